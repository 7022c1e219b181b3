# RKE2: kubernetes and its Canal or Flannel network.
# The supervisor's 9345, through which machines join, stays open.
version: 1
profiles: [kubernetes, flannel]
rules:
  - name: vxlan
    ports: [4789/udp]
    allow: [nodes, control-plane]
  - name: canal-health
    ports: [9099]
    allow: [cluster]
