{{- if not .Values.adminToken.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "inferpulse.name" .) }}
apiVersion: v1
kind: Secret
{{ include "inferpulse.metadata" . }}
data:
  {{ .Values.adminToken.key | quote }}: {{ dig "data" .Values.adminToken.key (randAlphaNum 43 | b64enc) $installed | quote }}
{{- end }}
