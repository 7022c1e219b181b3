# Cilium's tunnels, health, Hubble, metrics and debug ports.
version: 1
rules:
  - name: overlay
    ports: [6081/udp, 8472/udp]
    allow: [nodes, control-plane]
  - name: encryption
    ports: [51871/udp, ip-proto-50]
    allow: [nodes, control-plane]
  # Health and mutual authentication. Cilium's own addresses on a node lie in the pod range.
  - name: agent
    ports: [4240, 4250]
    allow: [cluster]
  - name: hubble
    ports: [4244-4245]
    allow: [cluster]
  - name: metrics
    ports: [9962-9964]
    allow: [cluster]
  - name: local
    ports: [4251, 6060-6062, 9878-9879, 9890-9891, 9893, 9901]
    allow: []
