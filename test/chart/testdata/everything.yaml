# Every option on.
image:
  repository: registry.example:5000/team/portguard
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
  pullSecrets: [registry]
policyFiles: {monitoring.txt: 10.9.0.0/16}
privileged: false
endpoints: {port: 9790, loopbackOnly: false, tlsSecret: serving, metricsClientAuth: true}
apiServer: {host: "fd00::1"}
node: {condition: true, events: true, liftTaint: example.com/unguarded}
podMonitor: {enabled: true, labels: {release: prometheus}, tlsConfig: {serverName: portguard}}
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
