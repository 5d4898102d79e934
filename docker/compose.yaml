# The server, with traces, metrics, alerts and a dashboard. Choose one profile:
#   docker compose -f docker/compose.yaml --profile gpu up
#   docker compose -f docker/compose.yaml --profile cpu up
name: inferpulse

x-environment: &environment
  INFERPULSE_ENDPOINT: http://collector:4317
  # Prometheus scrapes the same series.
  OTEL_METRICS_EXPORTER: none
  INFERPULSE_DRAIN_NOTICE: "5"
  INFERPULSE_DRAIN_TIMEOUT: "25"
  # Made at the first start. With it, Prometheus also gets the series by tenant, and exemplars.
  METRICS_TOKEN_FILE: /var/lib/inferpulse-scrape/token
  # The host name would change with each new container.
  INFERPULSE_NODE_NAME: ${INFERPULSE_NODE_NAME:-inferpulse}
  # These pass through, if they are set.
  INFERPULSE_ADMIN_TOKEN:
  INFERPULSE_ALERT_URL:
  INFERPULSE_TENANT_FROM:
  INFERPULSE_TENANTS:
  INFERPULSE_ADMISSION:
  INFERPULSE_HISTORY:
  INFERPULSE_HISTORY_MAX_BYTES:
  HF_TOKEN:
  VLLM_USE_RUST_FRONTEND:
  VLLM_NO_USAGE_STATS: "1"
  HF_HUB_DISABLE_TELEMETRY: "1"

x-server: &server
  image: inferpulse-vllm:0.1.0
  pull_policy: build
  build:
    context: ..
    dockerfile: docker/Dockerfile.vllm
  command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} ${FLAGS:-}
  ports: ["127.0.0.1:${PORT:-8000}:8000"]
  networks:
    default:
      aliases: [inferpulse]
  volumes:
    # History, incidents and the generated token. `down` keeps it, and `down --volumes` does not.
    - state:/var/lib/inferpulse
    - scrape-token:/var/lib/inferpulse-scrape
    - cache:/home/vllm
  shm_size: 8gb
  # The notice, the timeout, 5 s to flush, and 10 s to spare.
  stop_grace_period: 45s
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # So it stops first, and its last spans have somewhere to go.
  depends_on: [collector]

services:
  gpu:
    <<: *server
    profiles: [gpu]
    environment:
      <<: *environment
      INFERPULSE_CPU_FALLBACK: "off"
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu:
    <<: *server
    profiles: [cpu]
    environment:
      <<: *environment
      INFERPULSE_CPU_FALLBACK: "on"
      NVIDIA_VISIBLE_DEVICES: void

  collector:
    image: otel/opentelemetry-collector:0.158.0
    command: [--config=/etc/otelcol/config.yaml]
    volumes: ["./compose/collector.yaml:/etc/otelcol/config.yaml:ro"]
    restart: unless-stopped
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.19.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.13.1
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./helm/inferpulse/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - scrape-token:/etc/prometheus/scrape:ro,nocopy
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.2.3
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # Anyone who reaches the port can look, and there is no account to log in to.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/inferpulse.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./compose/grafana-datasources.yaml:/etc/grafana/provisioning/datasources/inferpulse.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/inferpulse.yaml:ro
      - ./helm/inferpulse/files/dashboard.json:/etc/grafana/dashboards/inferpulse.json:ro
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  state:
  scrape-token:
  cache:
  prometheus:
