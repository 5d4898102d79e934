apiVersion: 1
providers:
  - name: inferpulse
    type: file
    options:
      path: /etc/grafana/dashboards
