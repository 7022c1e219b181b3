# Talos Linux: kubernetes, etcd's HTTP port and Flannel.
# apid (50000) and trustd (50001) stay open, for administrators and joining machines.
version: 1
profiles: [kubernetes]
rules:
  - name: etcd-http
    ports: [2383]
    allow: [nodes, control-plane]
    needsListedMembers: true
  - name: vxlan
    ports: [4789/udp]
    allow: [nodes, control-plane]
  # Peers come from any address.
  - name: kubespan
    ports: [51820/udp]
    allow: [any]
