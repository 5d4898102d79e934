{{- if .Values.alerts.enabled }}
{{- /* The Prometheus Operator names a job after its Service. */}}
{{- $ours := printf "job=%q, namespace=%q" (include "inferpulse.name" .) .Release.Namespace }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "inferpulse.metadata" . }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"inferpulse\"" $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
