#!/usr/bin/env bash
# Checks the deployment files with their own tools: promtool, helm, docker-compose, hadolint and kubernetes-validate.
set -euo pipefail
cd "$(dirname "$0")"

promtool check config prometheus/prometheus.yml
promtool test rules prometheus/alerts.test.yml
EDIC_API_KEY=key docker-compose config --quiet
hadolint ../Dockerfile

rendered=$(mktemp --suffix .yaml)
trap 'rm "$rendered"' EXIT
for options in bundleVolume.configMap.name=bundle autoscaling.enabled=true,tlsSecret=tls,env.EDIC_MONITOR=true; do
  helm lint --quiet --strict helm/edic --set "image=edic,keySecret=keys,$options"
  helm template guard helm/edic --set "image=edic,keySecret=keys,$options" > "$rendered"
  kubernetes-validate --strict "$rendered"
done
