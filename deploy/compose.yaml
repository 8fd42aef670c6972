# edic on port 8080, Prometheus on 9090 and Grafana on 3000, all on loopback.
name: edic
services:
  edic:
    build: ..
    environment:
      EDIC_API_KEY: ${EDIC_API_KEY:?set EDIC_API_KEY to the key that clients will send}
      EDIC_METRICS_LISTEN: 0.0.0.0:9464
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["backbone:/cache"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboard.json:ro

volumes:
  backbone:
