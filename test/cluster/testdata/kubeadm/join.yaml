apiVersion: kubeadm.k8s.io/v1beta4
kind: JoinConfiguration
discovery:
  bootstrapToken: {apiServerEndpoint: "10.0.0.5:6443", token: tester.0123456789abcdef, unsafeSkipCAVerification: true}
nodeRegistration:
  kubeletExtraArgs: [{name: node-ip, value: "10.0.0.7,fd00::7"}, {name: housekeeping-interval, value: 25s}]
  taints: [{key: example.com/unguarded, effect: NoSchedule}]
timeouts: {discovery: 20m, tlsBootstrap: 20m, kubeletHealthCheck: 20m, kubernetesAPICall: 10m}
