{{- include "inferpulse.check" . -}}
apiVersion: apps/v1
kind: Deployment
{{ include "inferpulse.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # Time to pull the image, and then to start.
  progressDeadlineSeconds: {{ add 900 .Values.startupSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- if include "inferpulse.hasSingleWriterClaim" . }}
      # A new pod on another machine would wait for ever for the volume that the old one holds.
      maxSurge: 0
      maxUnavailable: 1
      {{- else }}
      {{- toYaml .Values.rollout | nindent 6 }}
      {{- end }}
  selector:
    matchLabels:
      {{- include "inferpulse.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "inferpulse.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" "inferpulse") .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ include "inferpulse.graceSeconds" . }}
      # A Service named inferpulse, vllm or sglang would set variables that read as settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range list "imagePullSecrets" "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- if get $.Values . }}
      {{- pick $.Values . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if eq .Values.mode "proxy" }}
      # In this form, the upstream gets its SIGTERM only once the proxy has drained and exited.
      initContainers:
        - {{ merge (dict "name" "upstream" "restartPolicy" "Always") .Values.proxy.upstream | toYaml | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "inferpulse.container" . | indent 10 | trim }}
      volumes:
        - name: state
          {{- $own := and (include "inferpulse.persistence" . | fromJson) (include "inferpulse.name" .) }}
          {{- include "inferpulse.claimOrEmpty" (.Values.stateClaim | default $own) | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- if hasKey .Values.settings "tenants" }}
        - name: tenants
          configMap:
            name: {{ include "inferpulse.name" . }}-tenants
        {{- end }}
        {{- with include "inferpulse.engine" . | fromJson }}
        - name: cache
          {{- include "inferpulse.claimOrEmpty" .cacheClaim | nindent 10 }}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .sharedMemory | quote }}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
