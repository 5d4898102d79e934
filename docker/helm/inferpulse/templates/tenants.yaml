{{- if hasKey .Values.settings "tenants" }}
{{- $tenants := .Values.settings.tenants | default dict }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "inferpulse.name" . }}-tenants
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "inferpulse.labels" . | nindent 4 }}
data:
  tenants: {{ ternary $tenants (toYaml $tenants) (kindIs "string" $tenants) | quote }}
{{- end }}
