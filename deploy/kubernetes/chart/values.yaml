# docs/kubernetes.md describes these.

image:
  # No image is published: build deploy/kubernetes/image/Dockerfile, and push it to your registry.
  repository: rollbox
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# none: a user namespace, so no right at all on the node. It needs Kubernetes 1.33.
# full: a privileged container, which adds cgroups, networks and microVMs.
privilege: none

token:
  # A Secret whose key `token` is the admin's token. Without one, the chart makes it.
  existingSecret: ""

tls:
  # A Secret of type kubernetes.io/tls.
  existingSecret: ""

port: 7655

# Any of docs/settings.md, such as `pool: 8` or `registry_mirrors: [docker.io=mirror.example]`.
settings: {}

# How long a pod that is told to stop waits for its sandboxes, before it ends them.
drainSeconds: 600

storage:
  # A directory of the node keeps images across restarts. It needs privilege: full.
  hostPath: ""
  # Of the emptyDir that is used otherwise.
  sizeLimit: ""

# The sandboxes run inside the pod, so give it most of the node.
resources:
  requests:
    cpu: "1"
    memory: 2Gi

networkPolicy:
  # Peers as in a NetworkPolicy's `from`. If there are any, nobody else can connect.
  from: []

maxUnavailable: 10%
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
