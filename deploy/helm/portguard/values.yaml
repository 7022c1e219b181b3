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
# A change takes effect with no restart. Helm reads 0443 as 291 and 1.10 as 1.1, so quote such values.
# The `kubernetes` profile closes etcd too: to all but the nodes and the private ranges that they are in,
# until zones.control-plane or zones.nodes lists the machines.
policy:
  version: 1
  mode: enforce
  kubernetes:
    enabled: true
  profiles: [kubernetes]
# The policy file, as text (`--set-file policyText=config.yaml`). Replaces `policy`, its mode too.
policyText: ""
# Files beside the policy, by name: the zone files that it lists.
policyFiles: {}
# A ConfigMap of your own with a key config.yaml. Replaces the three values above.
existingConfigMap: ""
# A hook runs `portguard check` first, so that a broken policy fails the install or the upgrade.
checkPolicy: true

# Follow a NodeGuardPolicy, which the controller rolls out in stages; see docs/rollout.md.
# The policy above guards each node until its first revision comes.
nodeGuardPolicy:
  name: ""
  # false: you apply deploy/kubernetes/crds.yaml yourself.
  installCRDs: true

# Watches Nodes and pods once for the whole cluster, and publishes the members.
controller:
  # false: every daemon watches them itself, and may read every pod.
  enabled: true
  replicas: 2
  # Added to uninstall.tolerations, node.liftTaint and the taints of a node that is starting.
  tolerations: []
  nodeSelector: {}
  # By default it requests 10m and 64Mi, with no limit.
  resources: {}

# false: no privileged container, only these capabilities.
privileged: true
capabilities: [BPF, NET_ADMIN, PERFMON]

# Folders on the node.
host:
  # A mounted bpffs. Its pins keep the guard in place while no pod runs.
  bpffs: /sys/fs/bpf
  # Holds the last good policy and the cluster's members.
  stateDir: /var/lib/portguard
  # Install a systemd unit that closes the ports at boot, long before the pod runs.
  # The pod then mounts /etc and /run/systemd, which gives it root on the node even if it is not privileged.
  bootUnit: true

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
  relabelings: []
prometheusRule:
  enabled: false
  labels: {}

# The hook that cleans every node during `helm uninstall`.
uninstall:
  enabled: true
  # For tools that skip the hook. true: the pods remove the guard, which OPENS EVERY PORT.
  cleanUp: false
  # Keep it below Helm's own --timeout, which is 5m.
  timeout: 4m
  # Not "everything": the hook must stay off the nodes that are down.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node-role.kubernetes.io/etcd, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}

# The name of the objects, in place of one made from the release's.
fullnameOverride: ""
commonLabels: {}
rbac:
  create: true
serviceAccount:
  create: true
  # The daemons' account. The controller's is NAME-controller, and the hook's NAME-uninstall.
  name: ""
  annotations: {}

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
# The controller and the check get them too, read-only. For instance zone files, or the certificates that `healthChecks` name.
extraVolumes: []
extraVolumeMounts: []
