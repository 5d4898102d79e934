# `vllm` and `sglang` run `inferpulse serve` on that engine. `proxy` runs `inferpulse proxy` beside
# a server of your own.
mode: vllm

image:
  # Required: where you pushed the image built from the mode's Dockerfile.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

vllm:
  # Required in this mode: a Hugging Face name, or a path on one of `volumes`.
  model: ""
  # Further `vllm serve` flags, a word each. More than one GPU also needs a flag such as
  # --tensor-parallel-size.
  args: []
  # `python`, `rust` or `auto`. Empty means vLLM's own default.
  frontEnd: ""
  # With 0, the slow CPU worker is allowed. Otherwise a pod that finds no GPU stops.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # The size of /dev/shm. What is used counts against the memory limit.
  sharedMemory: 8Gi
  # A claim for models and compiled kernels. Without one, each new pod downloads the model.
  cacheClaim: ""

# As `vllm`, with the flags of `sglang serve`, such as --tp-size, and no `frontEnd`.
sglang:
  model: ""
  args: []
  gpus: 1
  gpuResource: nvidia.com/gpu
  sharedMemory: 8Gi
  cacheClaim: ""

proxy:
  # Required in this mode: the server, as a Kubernetes container with at least an `image`.
  upstream: {}
  # Where it listens on 127.0.0.1.
  upstreamPort: 8080

# The address to listen on. An IPv6 cluster needs "::".
host: 0.0.0.0
service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Any setting of docs/settings.md that has no value of its own here, as in `max_concurrent: 8`.
# `tenants` goes into a ConfigMap, so a change to it reaches running pods.
settings: {}
# Further variables, such as HF_TOKEN, in Kubernetes' own form.
env: []
envFrom: []

adminToken:
  # A Secret of yours. Without one, the chart makes a token and keeps it across upgrades.
  existingSecret: ""
  key: admin-token
# The chart makes these two with the admin token. If that is yours, bring these too.
# Lets the ServiceMonitor scrape the series by tenant, and exemplars.
metricsToken:
  existingSecret: ""
  key: metrics-token
# With `tenant_from: api_key`, gives a key the same name on every replica.
tenantSecret:
  existingSecret: ""
  key: tenant-secret

# History and incidents outlive the container. With a claim, which all replicas share, they outlive
# the pod too. You must choose: set `enabled`, or `stateClaim`, or `settings.history: false`.
persistence:
  # true makes a claim, which stays when the release is uninstalled. With false, each rollout deletes
  # history, and with it the tenants' usage.
  enabled: null
  # At least settings.history_max_bytes (512 MiB for all replicas together) and 256Mi for incidents.
  size: 2Gi
  # Empty means the cluster's default. It must have working file locks.
  storageClass: ""
  # Several replicas need ReadWriteMany. With the others, `rollout` is not used: the old pod stops
  # before the new one starts.
  accessMode: ReadWriteOnce
# Or a claim of yours. Unless it is ReadWriteMany, keep to one replica and swap the `rollout` values.
stateClaim: ""

# The pod's grace period is the sum of these, and 10 s.
drain:
  noticeSeconds: 5
  timeoutSeconds: 25
  flushSeconds: 5
# How long a container may take to listen. For an engine that includes downloading the model.
startupSeconds: 1800

replicas: 1
# A new pod starts before an old one stops, which takes a spare GPU. If there is none, swap these.
rollout:
  maxSurge: 1
  maxUnavailable: 0
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs an adapter that serves inferpulse_capacity_load_ratio and inferpulse_requests_waiting as
# custom metrics.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # The share of its on-target capacity that a pod should use. It applies where `settings` has
  # targets, and 0 turns it off.
  load: 0.8
  # The queue covers the times when the load is not known.
  queuedPerPod: 4
  # An empty queue does not mean an idle pod, and a new pod is slow to start.
  scaleDownSeconds: 900

# The first two need the Prometheus Operator. `labels` are for its selectors.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# CPU and memory of inferpulse's container. GPUs are added from the engine's `gpus`.
resources: {}
volumes: []
volumeMounts: []

# On OpenShift, set the three ids to null.
podSecurityContext:
  fsGroup: 2000
  # Otherwise each new pod would change the mode of every file on a claim that others are using.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  runAsUser: 2000
  runAsGroup: 0
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

podLabels: {}
podAnnotations: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
