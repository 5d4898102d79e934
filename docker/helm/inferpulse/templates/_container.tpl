{{- define "inferpulse.container" -}}
{{- $engine := include "inferpulse.engine" . | fromJson -}}
name: inferpulse
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  {{- if $engine }}
  - {{ $engine.model | quote }}
  {{- range $engine.args }}
  - {{ include "inferpulse.text" . | quote }}
  {{- end }}
  {{- else }}
  - --upstream=http://127.0.0.1:{{ .Values.proxy.upstreamPort }}
  {{- end }}
  - {{ printf "--host=%s" .Values.host | quote }}
  - --port={{ .Values.service.port }}
ports:
  - name: http
    containerPort: {{ .Values.service.port }}
env:
  - name: INFERPULSE_ADMIN_TOKEN
    valueFrom:
      secretKeyRef:
        name: {{ include "inferpulse.tokenSecret" . | quote }}
        key: {{ .Values.adminToken.key | quote }}
  {{- with include "inferpulse.secretKey" (list . "metricsToken" "metrics-token") }}
  - name: INFERPULSE_METRICS_TOKEN
    valueFrom:
      secretKeyRef: {{ . }}
  {{- end }}
  {{- with include "inferpulse.secretKey" (list . "tenantSecret" "tenant-secret") }}
  - name: INFERPULSE_TENANT_SECRET
    valueFrom:
      secretKeyRef: {{ . }}
  {{- end }}
  {{- with .Values.drain }}
  - name: INFERPULSE_DRAIN_NOTICE
    value: {{ int .noticeSeconds | quote }}
  - name: INFERPULSE_DRAIN_TIMEOUT
    value: {{ int .timeoutSeconds | quote }}
  - name: INFERPULSE_EXPORT_TIMEOUT
    value: {{ int .flushSeconds | quote }}
  {{- end }}
  {{- if $engine }}
  - name: INFERPULSE_CPU_FALLBACK
    value: {{ ternary "off" "on" (gt (int $engine.gpus) 0) | quote }}
  {{- with $engine.frontEnd }}
  - name: VLLM_USE_RUST_FRONTEND
    value: {{ get (dict "python" "0" "rust" "1" "auto" "auto") . | quote }}
  {{- end }}
  {{- if not $engine.gpus }}
  # The image's default would give a pod that asks for no GPU all of them.
  - name: NVIDIA_VISIBLE_DEVICES
    value: void
  {{- end }}
  {{- end }}
  {{- if hasKey .Values.settings "tenants" }}
  - {name: INFERPULSE_TENANTS_FILE, value: /etc/inferpulse/tenants}
  {{- end }}
  {{- range $name, $value := omit .Values.settings "tenants" }}
  - name: INFERPULSE_{{ upper $name }}
    value: {{ include "inferpulse.text" $value | quote }}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
startupProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
readinessProbe:
  httpGet: {path: /health/ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
# Patient, since a restart loads the model again.
livenessProbe:
  httpGet: {path: /health/live, port: http}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- $resources := deepCopy .Values.resources }}
{{- if and $engine $engine.gpus }}
{{- $resources = merge $resources (dict "limits" (dict $engine.gpuResource (int $engine.gpus))) }}
{{- end }}
resources:
  {{- toYaml $resources | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: state, mountPath: /var/lib/inferpulse}
  - {name: tmp, mountPath: /tmp}
  {{- if hasKey .Values.settings "tenants" }}
  # The whole folder: Kubernetes does not update a file that is mounted by subPath.
  - {name: tenants, mountPath: /etc/inferpulse, readOnly: true}
  {{- end }}
  {{- if $engine }}
  - {name: cache, mountPath: "/home/{{ .Values.mode }}"}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}
