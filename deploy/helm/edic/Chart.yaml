apiVersion: v2
name: edic
description: A guard service against indirect prompt injection
version: 0.1.0
appVersion: 0.1.0
