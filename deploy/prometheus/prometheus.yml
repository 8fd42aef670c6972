global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: edic
    static_configs:
      - targets: ["edic:9464"]
