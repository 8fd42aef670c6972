groups:
  - name: edic
    rules:
      - alert: EdicDown
        expr: absent(edic_ready == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No replica is ready.}
      - alert: EdicReplicaNotReady
        expr: edic_ready == 0 or up{job="edic"} == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A replica is down, is still loading or fails its self-test."}
      - alert: EdicErrors
        expr: sum(rate(edic_requests_total{status=~"500|503"}[5m])) / sum(rate(edic_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than 1% of requests fail.}
      - alert: EdicSheddingLoad
        expr: sum(rate(edic_requests_total{status="429"}[5m])) / sum(rate(edic_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: More than 5% of requests are refused. Add replicas.}
      - alert: EdicReloadFailed
        expr: increase(edic_reloads_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A reload failed, and the old {{ $labels.part }} stayed in service."}
      - alert: EdicManyInjections
        expr: >-
          sum(increase(edic_documents_total{verdict="injected"}[15m])) / sum(increase(edic_documents_total[15m])) > 0.2
          and sum(increase(edic_documents_total[15m])) > 100
        for: 5m
        labels: {severity: warning}
        annotations: {summary: A fifth of documents are injected. That is an attack or a new source of false alarms.}
