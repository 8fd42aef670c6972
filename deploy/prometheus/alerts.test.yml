rule_files: [alerts.yml]
tests:
  - name: A healthy server raises nothing
    interval: 1m
    input_series:
      - {series: edic_ready, values: 1+0x30}
      - {series: 'edic_requests_total{status="200"}', values: 0+100x30}
      - {series: 'edic_requests_total{status="429"}', values: 0+1x30}
      - {series: 'edic_requests_total{status="500"}', values: 0+0x30}
      - {series: 'edic_reloads_total{result="failed"}', values: 0+0x30}
      - {series: 'edic_documents_total{verdict="clean"}', values: 0+100x30}
      - {series: 'edic_documents_total{verdict="injected"}', values: 0+2x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: A server with every fault raises every alert
    interval: 1m
    input_series:
      - {series: edic_ready, values: 0+0x30}
      - {series: 'edic_requests_total{status="429"}', values: 0+10x30}
      - {series: 'edic_requests_total{status="500"}', values: 0+10x30}
      - {series: 'edic_reloads_total{result="failed"}', values: 0+1x30}
      - {series: 'edic_documents_total{verdict="injected"}', values: 0+20x30}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [{value: 6}]}
