# k3s: kubernetes, flannel, the registry mirror and local services.
# The supervisor shares 6443 with the API server and stays open.
version: 1
profiles: [kubernetes, flannel]
rules:
  - name: registry-mirror
    ports: [5001]
    allow: [nodes, control-plane]
  # etcd's HTTP port and containerd's streaming server.
  - name: local
    ports: [2382, 10010]
    allow: []
