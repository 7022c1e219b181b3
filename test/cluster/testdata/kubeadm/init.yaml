# The machines are emulated, so everything is given more time and less to do.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{token: tester.0123456789abcdef, ttl: 0s}]
localAPIEndpoint: {advertiseAddress: 10.0.0.5}
patches: {directory: /etc/kubeadm/patches}
nodeRegistration:
  imagePullPolicy: Never
  kubeletExtraArgs: [{name: node-ip, value: "10.0.0.5,fd00::5"}, {name: housekeeping-interval, value: 25s}]
  taints:
    - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
    - {key: example.com/unguarded, effect: NoSchedule}
timeouts: {kubeletHealthCheck: 20m, kubernetesAPICall: 10m}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
controlPlaneEndpoint: "10.0.0.6:6443"
imageRepository: localhost
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: 10.244.0.0/16, serviceSubnet: 10.96.0.0/16}
etcd:
  local:
    imageTag: v1.34.3
    extraArgs:
      - {name: unsafe-no-fsync, value: "true"}
      - {name: heartbeat-interval, value: "1000"}
      - {name: election-timeout, value: "10000"}
      # By default etcd listens on one family, and both are to be probed.
      - {name: listen-client-urls, value: "https://0.0.0.0:2379"}
      - {name: listen-peer-urls, value: "https://0.0.0.0:2380"}
      - {name: log-level, value: error}
    extraEnvs: [{name: GOGC, value: "400"}]
# These three run on the router. Their flags here replace kubeadm's own.
apiServer:
  extraArgs:
    - {name: advertise-address, value: 10.0.0.6}
    - {name: etcd-servers, value: "http://127.0.0.1:2379"}
    - {name: etcd-servers-overrides, value: "/nodes#https://10.0.0.5:2379,/configmaps#https://10.0.0.5:2379"}
    - {name: etcd-readycheck-timeout, value: 30s}
    - {name: etcd-healthcheck-timeout, value: 30s}
controllerManager:
  extraArgs:
    - {name: leader-elect, value: "false"}
    - {name: node-monitor-grace-period, value: 20m}
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
readOnlyPort: 10255
cgroupDriver: cgroupfs
# Images cannot be pulled again.
imageGCHighThresholdPercent: 100
runtimeRequestTimeout: 10m
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
nodeLeaseDurationSeconds: 240
crashLoopBackOff: {maxContainerRestartPeriod: 10s}
featureGates: {KubeletCrashLoopBackOffMax: true}
