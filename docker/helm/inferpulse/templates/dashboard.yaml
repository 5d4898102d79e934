{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "inferpulse.metadata" . }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  inferpulse.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
