# Durations are written as in Go, and may have days of 24 hours: 500ms, 90s, 1h30m, 3d.

image:
  # Build the Dockerfile, push the image where your nodes can pull it, and name it here.
  repository: muster
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., which overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# ---- Policy

# Used where neither the pod, its owners nor its namespace sets muster.dev/<key>.
# Also accepted: min-members, queue, time-limit, on-time-limit, within, requeue-limit, provisioning-class and
# provisioning-timeout. A time-limit here applies only to work that runs to completion, and not to services.
defaults:
  wait-for-room: true
  gather-timeout: 5m
  schedule-timeout: 5m
  ready-timeout: 30m
  recovery-timeout: 10m
  requeue-backoff: 60s
# The maximum schedule-timeout that a workload may set.
maxScheduleTimeout: 1h
# Within a priority: arrival, or fair, which prefers the namespace with the lowest recent usage.
order: arrival
# With order: fair, the half-life of past usage.
fairHalfLife: 24h
# Whether pods that do not fit are ungated, so that an autoscaler adds nodes: true, false or auto.
# auto checks for the ConfigMap kube-system/cluster-autoscaler-status and for Karpenter's API.
autoscaler: auto
# Node labels, widest first. A gang is placed in the narrowest domain where it fits now. Absent labels are skipped.
topologyLevels:
  - topology.kubernetes.io/zone
  - cloud.google.com/gce-topology-block
  - cloud.google.com/gce-topology-subblock
  - cloud.google.com/gce-topology-host
  - topology.k8s.aws/network-node-layer-1
  - topology.k8s.aws/network-node-layer-2
  - topology.k8s.aws/network-node-layer-3
  - topology.k8s.aws/network-node-layer-4
  - network.topology.nvidia.com/core
  - network.topology.nvidia.com/spine
  - network.topology.nvidia.com/leaf
  - network.topology.nvidia.com/accelerator
  - fabric.topograph.run/tier-3
  - fabric.topograph.run/tier-2
  - fabric.topograph.run/tier-1
  - fabric.topograph.run/tier-0
  - accelerator.topograph.run/domain
  - nvidia.com/gpu.clique
# Once the queue head has waited this long, any entry that fits may start before it, and so starve it. Empty means never.
passAfter: ""
# Gang schedulers by schedulerName: coscheduling, fluence, volcano or external. muster never gates their pods.
schedulers:
  scheduler-plugins-scheduler: coscheduling
  fluence: fluence
  volcano: volcano
  kai-scheduler: external
  yunikorn: external
# Custom workload kinds. Each gets its RBAC and webhook rules. The last three keys are optional.
#   - apiVersion: example.com/v1
#     kind: Sim
#     plural: sims
#     replicas: [spec.roles.*.replicas]
#     suspend: spec.suspend
#     templates: [spec.roles.*.template]
#     runToCompletion: true
kinds: []
# Label selectors that narrow the scope, which is always within namespaces labelled
# muster.dev/enabled=true and never kube-system or muster's own. objectSelector applies to pods.
namespaceSelector: {}
objectSelector: {}

# ---- Webhooks

# What happens to pods and workloads when no replica responds. Ignore admits them, so a gang may start
# ungated; Fail rejects them. The ProvisioningRequest check always fails closed.
failurePolicy: Ignore
# Added to both webhook configurations.
webhookAnnotations: {}

certificates:
  # managed: muster generates, shares, injects and renews its own CA and serving pair.
  # certManager: cert-manager does. secret: you do. An upgrade that changes the mode is rejected.
  mode: managed
  # For managed and certManager. Each is renewed after two thirds of its lifetime.
  caLifetime: 8760h
  lifetime: 2160h
  # For certManager: {name, kind, group} of an issuer that fills in ca.crt. Empty creates a private CA.
  issuerRef: {}
  # For secret: a Secret with tls.crt and tls.key for <name>.<namespace>.svc, and its CA in PEM.
  secretName: ""
  caBundle: ""

# Name a ConfigMap to accept reviews only from callers with a certificate signed by the CA in it.
# The API server must be set up to present one.
clientCA:
  configMapName: ""
  key: ca.crt

# Runs `muster uninstall` before Helm removes anything. Disable it if you apply the rendered chart
# without Helm, or the hook's Job would run at once.
uninstallHook:
  enabled: true

# ---- Server

# Every replica serves admission; one of them reconciles.
replicas: 2
# Admission processes in each replica. One uses at most a core.
workers: 1
# The address to listen on: "::" in an IPv6 cluster.
host: 0.0.0.0
port: 8443
service:
  port: 443
# How long a stopping replica continues to serve, so that the API server moves its connections elsewhere.
drain: 5s
# The resync interval: how often the controller reconciles every group.
sweepInterval: 5m
logLevel: info

# ---- Pods

# Measured: under 100 MiB idle, and under 200 MiB as the leader of a cluster with 30,000 pods.
# No CPU limit, because throttling would delay every pod creation in scope.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 512Mi
# Empty creates a class with the highest non-system priority, which only muster's namespace may use.
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
podLabels: {}
podAnnotations: {}
# Set runAsUser and runAsGroup to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Limits incoming traffic to the two ports. Each list holds NetworkPolicy peers; empty means any source.
networkPolicy:
  enabled: false
  webhookFrom: []
  metricsFrom: []

# ---- Monitoring

metrics:
  # Plain HTTP; 0 disables it.
  port: 8080
# These two need the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
alerts:
  enabled: false
  labels: {}
  # Keep it below a third of certificates.lifetime, which is the validity remaining at a normal renewal.
  certificateExpiry: 168h
# A Grafana dashboard of the queue, in a ConfigMap that Grafana's sidecar finds by these labels.
dashboard:
  enabled: false
  # The namespace that the sidecar watches. Empty means the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
