# Weave Net's control, data and metrics ports.
version: 1
rules:
  - name: mesh
    ports: [6783, 6783-6784/udp, ip-proto-50]
    allow: [nodes, control-plane]
  - name: metrics
    ports: [6782]
    allow: [cluster]
  - name: local-api
    ports: [6784]
    allow: []
