# A guard that needs no API server. On each node, write /etc/portguard/config.yaml (config.yaml beside
# this file is a start), put your own image in below, and copy this file into the kubelet's staticPodPath.
apiVersion: v1
kind: Pod
metadata:
  name: portguard
  namespace: kube-system
  # `kubectl portguard` finds the pods by these.
  labels: {app.kubernetes.io/name: portguard, app.kubernetes.io/component: guard}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  priority: 2000001000 # The kubelet cannot look up the class.
  containers:
    - name: portguard
      image: "localhost/portguard:dev"
      # To take the guard off the node, change this to [uninstall, node] before you delete the file.
      args: [run]
      securityContext: {privileged: true, readOnlyRootFilesystem: true}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      startupProbe:
        httpGet: {host: 127.0.0.1, port: 9789, path: /healthz}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 9789, path: /healthz}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {host: 127.0.0.1, port: 9789, path: /readyz}
        timeoutSeconds: 5
      volumeMounts:
        - {name: policy, mountPath: /etc/portguard, readOnly: true}
        - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
        - {name: state, mountPath: /var/lib/portguard}
  volumes:
    - {name: policy, hostPath: {path: /etc/portguard, type: DirectoryOrCreate}}
    - {name: bpffs, hostPath: {path: /sys/fs/bpf, type: Directory}}
    - {name: state, hostPath: {path: /var/lib/portguard, type: DirectoryOrCreate}}
