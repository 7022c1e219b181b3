image:
  # No image is published. `make image-push IMAGE=...` puts one in your own registry.
  repository: localhost/portguard
  tag: dev
  # sha256:...; replaces the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The policy file, as values. Yours are merged into these, so `--set policy.mode=audit` works.
# A change takes effect with no restart.
policy:
  version: 1
  mode: enforce
  kubernetes:
    enabled: true
  profiles: [kubernetes]
# The policy file, as text (`--set-file policyText=config.yaml`). Replaces `policy`.
policyText: ""
# Files beside the policy, by name: the zone files that it lists.
policyFiles: {}
# A ConfigMap of your own with a key config.yaml. Replaces the three values above.
existingConfigMap: ""

# false: no privileged container, only these capabilities.
privileged: true
capabilities: [BPF, NET_ADMIN, PERFMON]

# Folders on the node.
host:
  # A mounted bpffs. Its pins keep the guard in place while no pod runs.
  bpffs: /sys/fs/bpf
  # Holds the last good policy and the cluster's members.
  stateDir: /var/lib/portguard

# /healthz, /readyz and /metrics, on the node's network.
endpoints:
  port: 9789
  # false: listen on every address, for Prometheus or a load balancer.
  loopbackOnly: true
  # A Secret with tls.crt and tls.key: serve HTTPS.
  tlsSecret: ""
  # /metrics requires a client certificate signed by ca.crt in that Secret.
  metricsClientAuth: false

# The API server's own address, for a cluster whose Service addresses do not work yet when the pod starts.
apiServer:
  host: ""
  port: 6443

# Each of these adds write access to the API.
node:
  # Keep a condition on the Node that says whether it is guarded.
  condition: false
  # Record an Event on the Node when that changes.
  events: false
  # The key of a start-up taint to lift once the node is guarded.
  liftTaint: ""

# These two need the Prometheus Operator's CRDs.
podMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # Used with endpoints.tlsSecret.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}

# The hook that cleans every node during `helm uninstall`.
uninstall:
  enabled: true
  # Keep it below Helm's own --timeout, which is 5m.
  timeout: 4m
  # Not "everything": the hook must stay off the nodes that are down.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/etcd, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}

priorityClassName: system-node-critical
maxUnavailable: 10%
tolerations:
  - operator: Exists
# A node that stops matching these keeps its last policy. Prefer `onNodes` in a rule.
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
# No memory limit: BPF maps count against it, twice over while a policy changes.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
podLabels: {}
podAnnotations: {}
extraEnv: []
# For instance the certificates that `healthChecks` name.
extraVolumes: []
extraVolumeMounts: []
