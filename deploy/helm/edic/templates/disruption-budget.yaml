apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "edic.labels" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "edic.labels" . }}
