global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: inferpulse
    authorization:
      credentials_file: scrape/token
    static_configs:
      - targets: ["inferpulse:8000"]
