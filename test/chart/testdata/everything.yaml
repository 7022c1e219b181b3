# Every option on.
image:
  repository: registry.example:5000/team/portguard
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
  pullSecrets: [registry]
policyFiles: {monitoring.txt: 10.9.0.0/16}
nodeGuardPolicy: {name: nodes}
privileged: false
endpoints: {port: 9790, loopbackOnly: false, tlsSecret: serving, metricsClientAuth: true}
apiServer: {host: "fd00::1"}
node: {condition: true, events: true, liftTaint: example.com/unguarded}
controller: {enabled: true, replicas: 3, tolerations: [{key: infra, operator: Exists}], nodeSelector: {pool: infra}, resources: {limits: {memory: 1Gi}}}
commonLabels: {app.kubernetes.io/name: other, release: common}
serviceAccount: {annotations: {note: "a: b"}}
podMonitor:
  enabled: true
  labels: {release: prometheus}
  tlsConfig: {serverName: portguard}
  relabelings: [{targetLabel: cluster, replacement: east}]
prometheusRule: {enabled: true, labels: {release: prometheus}}
maxUnavailable: 3
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: virtual, operator: DoesNotExist}]}]
podLabels: {team: "007", app.kubernetes.io/component: other}
podAnnotations: {note: "a: {{ b }}\n# c"}
extraEnv: [{name: GOMAXPROCS, value: "1"}]
extraVolumes: [{name: pki, hostPath: {path: /etc/kubernetes/pki/etcd}}]
extraVolumeMounts: [{name: pki, mountPath: /pki, readOnly: true}]
