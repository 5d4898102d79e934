{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "inferpulse.metadata" . }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "inferpulse.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    {{- $settings := .Values.settings }}
    {{- $hasTargets := or (regexMatch "(?i)(token|time)[-_]target" (toJson $settings)) $settings.gateway $settings.tenants_file }}
    {{- $hasHistory := not (regexMatch "(?i)^ *(0|false|no|n|off) *$" (toString $settings.history)) }}
    {{- if and .Values.autoscaling.load $hasTargets $hasHistory (ne .Values.mode "proxy") }}
    - type: Pods
      pods:
        metric:
          name: inferpulse_capacity_load_ratio
        target:
          type: AverageValue
          averageValue: {{ .Values.autoscaling.load | quote }}
    {{- end }}
    - type: Pods
      pods:
        metric:
          name: inferpulse_requests_waiting
        target:
          type: AverageValue
          averageValue: {{ .Values.autoscaling.queuedPerPod | quote }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
