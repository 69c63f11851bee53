image:
  # Built from the Dockerfile. See docs/kubernetes.md.
  repository: triptych
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each has a `name`, for its objects, and a `model`: a hub name or a folder. It may also have:
#   servedModelNames   its names in the API; by default, `model`
#   settings           as below, for this model
#   textOnly           true leaves out the encoder
#   encoderOnly        true leaves out the decoder, for a model that has none: BERT, CLIP or SigLIP
#   onePod             true runs `triptych serve` in one pod, instead of a Deployment for each stage
#   tokenizer, encoder, decoder, pod   overrides of the sections below
models:
  - name: smolvlm
    model: HuggingFaceTB/SmolVLM-256M-Instruct

# Flags for every service that takes them, without their dashes: {max-model-len: 4096}.
settings: {}

# What every workload starts from. The sections after it override this, with their defaults too.
workload:
  replicas: 1
  resources: {}
  gpus: 0
  # Overrides the top-level image, such as {tag: 0.2.0-cuda}.
  image: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}
  minReadySeconds: 0
  # The seconds in which to download and load a model.
  startupTimeout: 1800
  # Pods that an eviction may take at once. null makes no disruption budget.
  maxUnavailable: 1
  # Needs an adapter that offers `metric` through the custom metrics API: see files/prometheus-adapter.yaml.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metric: triptych_requests_in_flight
    target: 64

gateway:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
tokenizer:
  resources:
    requests: {cpu: 250m, memory: 768Mi}
encoder:
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # An old replica outlasts the start of the tokenizers that will replace its own.
  minReadySeconds: 30
  autoscaling: {metric: triptych_encoder_backlog, target: 4}
decoder:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
  minReadySeconds: 30
  autoscaling: {metric: "vllm:num_requests_waiting", target: 4}
pod:
  resources:
    requests: {cpu: 1, memory: 4Gi}
  autoscaling: {metric: "vllm:num_requests_waiting", target: 4}

# The seconds for which requests may go on after a pod is told to stop. The grace period follows from it.
drainTimeout: 30
gpuResource: nvidia.com/gpu
sharedMemory: 1Gi

# Mounted at /models, as the hub's cache (HF_HOME). By default each pod downloads into a volume of its own.
modelCache:
  # Makes one claim for all pods. `helm uninstall` deletes it.
  create: false
  size: 50Gi
  storageClassName: ""
  accessMode: ReadWriteMany
  existingClaim: ""
  # For an existing claim that has the models already. Nothing is downloaded.
  readOnly: false

# The volume for compiled kernels, such as {persistentVolumeClaim: {claimName: kernels}}. By default they are
# kept in the model cache if that is a writable claim, and else each pod compiles them as it starts.
kernelCache: {}

# Each is a value, for which a Secret is made, or the name of a Secret that exists.
hubToken: {value: "", existingSecret: "", key: token}
apiKey: {value: "", existingSecret: "", key: key}

# The Service of the OpenAI API.
service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  annotations: {}
  tlsSecret: ""

networkPolicy:
  enabled: true
  # Who may reach the metrics port of encoders and decoders. By default any pod: narrow it to your scrapers.
  scrapers:
    - namespaceSelector: {}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Alerts, for the Prometheus operator.
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard, under the label that Grafana's sidecar looks for.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
