{{- if not .Values.adminToken.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "inferpulse.name" .) }}
apiVersion: v1
kind: Secret
{{ include "inferpulse.metadata" . }}
data:
  {{- range list .Values.adminToken.key "metrics-token" "tenant-secret" }}
  {{ quote . }}: {{ dig "data" . (randAlphaNum 43 | b64enc) $installed | quote }}
  {{- end }}
{{- end }}
