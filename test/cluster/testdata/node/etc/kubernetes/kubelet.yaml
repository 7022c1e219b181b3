apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
readOnlyPort: 10255
authentication:
  x509: {clientCAFile: /etc/kubernetes/ca.crt}
staticPodPath: /etc/kubernetes/manifests
# Images cannot be pulled again.
imageGCHighThresholdPercent: 100
# An emulated machine is slow: give it more time and less to do.
runtimeRequestTimeout: 10m
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
