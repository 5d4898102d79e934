global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: inferpulse
    static_configs:
      - targets: ["inferpulse:8000"]
