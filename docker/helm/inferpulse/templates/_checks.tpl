{{/* What values.schema.json cannot check, or cannot explain. */}}
{{- define "inferpulse.check" -}}
{{- $values := .Values -}}
{{- $mode := .Values.mode -}}
{{- $engine := include "inferpulse.engine" . | fromJson -}}

{{- if not $values.image.repository -}}
{{- fail (printf "Set image.repository to where you pushed the image built from docker/Dockerfile.%s." $values.mode) -}}
{{- end -}}

{{- if $engine -}}
  {{- if not $engine.model -}}
  {{- fail (printf "Set %s.model to the model to serve: mode is %s." $mode $mode) -}}
  {{- end -}}
  {{- if $values.proxy.upstream -}}
  {{- fail (printf "proxy.upstream is set, but mode is %s. Set mode to proxy." $mode) -}}
  {{- end -}}
  {{- range $engine.args -}}
    {{- if regexMatch "^--(host|port|uds|ssl[-_]certfile)($|[= ])" (toString .) -}}
    {{- fail (printf "%s.args has %s, which would break the probes. Use host and service.port, and end TLS in front of the pod." $mode .) -}}
    {{- end -}}
    {{- if regexMatch "^--(grpc|headless)$" (toString .) -}}
    {{- fail (printf "%s.args has %s, with which nothing would answer the probes. The chart needs an HTTP front end." $mode .) -}}
    {{- end -}}
  {{- end -}}
  {{- if $values.sglang.frontEnd -}}
  {{- fail "sglang.frontEnd cannot be set: inferpulse stands only before SGLang's Python server." -}}
  {{- end -}}
  {{- range $values.env -}}
    {{- if and $engine.frontEnd (eq .name "VLLM_USE_RUST_FRONTEND") -}}
    {{- fail "Set vllm.frontEnd, or VLLM_USE_RUST_FRONTEND in env, not both." -}}
    {{- end -}}
  {{- end -}}
  {{- range $values.resources -}}
    {{- if hasKey . $engine.gpuResource -}}
    {{- fail (printf "Ask for %s with %s.gpus, not in resources." $engine.gpuResource $mode) -}}
    {{- end -}}
  {{- end -}}
{{- else -}}
  {{- if not $values.proxy.upstream.image -}}
  {{- fail "Set proxy.upstream.image to the server that the proxy stands in front of." -}}
  {{- end -}}
  {{- if eq (int $values.proxy.upstreamPort) (int $values.service.port) -}}
  {{- fail "proxy.upstreamPort and service.port must differ: the containers of a pod share their ports." -}}
  {{- end -}}
  {{- $hasQueue := and $values.settings.max_concurrent (gt (int $values.settings.max_queue) 0) -}}
  {{- $hasQueue = or $hasQueue (eq (toString $values.settings.admission) "adaptive") -}}
  {{- if and $values.autoscaling.enabled (not $hasQueue) -}}
  {{- fail "Autoscaling follows the queue, and the proxy has none. Set settings.max_concurrent and settings.max_queue." -}}
  {{- end -}}
{{- end -}}

{{- $hashesKeys := regexMatch "(?i)^ *api[-_]key *$" (toString $values.settings.tenant_from) -}}
{{- if and $hashesKeys (not (include "inferpulse.secretKey" (list . "tenantSecret" "tenant-secret"))) -}}
{{- fail "Set tenantSecret.existingSecret, or each replica would give an API key another name." -}}
{{- end -}}

{{- $owned := dict
  "admin_token" "Use adminToken.existingSecret."
  "metrics_token" "Use metricsToken.existingSecret."
  "tenant_secret" "Use tenantSecret.existingSecret."
  "state_dir" "Use persistence or stateClaim."
  "drain_notice" "Use drain.noticeSeconds."
  "drain_timeout" "Use drain.timeoutSeconds."
  "export_timeout" "Use drain.flushSeconds."
  "cpu_fallback" (printf "It follows %s.gpus." (ternary "sglang" "vllm" (eq $mode "sglang")))
  "admin_port" "A pod serves inferpulse's routes on service.port."
  "health_path" "The probes need the default."
  "metrics_path" "The ServiceMonitor needs the default."
-}}
{{- range $name, $advice := $owned -}}
  {{- if hasKey $values.settings $name -}}
  {{- fail (printf "settings.%s belongs to the chart. %s" $name $advice) -}}
  {{- end -}}
  {{- range $values.env -}}
    {{- if eq (lower .name) (printf "inferpulse_%s" $name) -}}
    {{- fail (printf "%s in env belongs to the chart. %s" .name $advice) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if hasKey $values.settings "alert_url" -}}
{{- fail "settings.alert_url would show a secret in the Deployment. Give INFERPULSE_ALERT_URL in env, from a Secret." -}}
{{- end -}}

{{- if and (hasKey $values.settings "tenants") (hasKey $values.settings "tenants_file") -}}
{{- fail "Set settings.tenants, or settings.tenants_file for a file that you mount, not both." -}}
{{- end -}}

{{- $mostPods := int (ternary $values.autoscaling.maxReplicas $values.replicas $values.autoscaling.enabled) -}}
{{- if and (gt $mostPods 1) (hasKey $values.settings "node_name") -}}
{{- fail "settings.node_name would give every replica the same name. Without it, each has its pod's." -}}
{{- end -}}

{{- $isChosen := kindIs "bool" ($values.persistence | default dict).enabled -}}
{{- $isOff := regexMatch "(?i)^ *(0|false|no|n|off) *$" (toString $values.settings.history) -}}
{{- if not (or $isChosen $values.stateClaim $isOff) -}}
{{- fail "Choose where history, and with it the tenants' usage, is kept. Set persistence.enabled=true for a new claim, stateClaim for one of yours, or persistence.enabled=false to lose it at each rollout." -}}
{{- end -}}

{{- with include "inferpulse.persistence" . | fromJson -}}
  {{- if $values.stateClaim -}}
  {{- fail "Set persistence.enabled for a new claim or stateClaim for an existing one, not both." -}}
  {{- end -}}
  {{- if and (gt $mostPods 1) (include "inferpulse.hasSingleWriterClaim" $) -}}
  {{- fail (printf "Replicas on several machines cannot share a %s claim. Set persistence.accessMode to ReadWriteMany." .accessMode) -}}
  {{- end -}}
  {{- $history := $values.settings.history_max_bytes | default "512MiB" -}}
  {{- if lt (include "inferpulse.bytes" .size | int64) (add (include "inferpulse.bytes" $history) 268435456) -}}
  {{- fail (printf "persistence.size must hold history_max_bytes (%s) and 256Mi for incidents, and is %s." (include "inferpulse.text" $history) .size) -}}
  {{- end -}}
{{- end -}}

{{- if and $values.autoscaling.enabled (gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas)) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." -}}
{{- end -}}
{{- end -}}
