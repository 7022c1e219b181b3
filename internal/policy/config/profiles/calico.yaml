# Calico's BGP, tunnels, Typha, health and metrics.
version: 1
rules:
  # A router that opens the session needs a rule of your own.
  - name: bgp
    ports: [179]
    allow: [nodes, control-plane]
  - name: overlay
    ports: [4789/udp, ip-proto-4]
    allow: [nodes, control-plane]
  - name: wireguard
    ports: [51820-51821/udp]
    allow: [nodes, control-plane]
  - name: typha
    ports: [5473]
    allow: [nodes, control-plane]
  - name: health
    ports: [9098-9099]
    allow: [cluster]
  - name: metrics
    ports: [9091, 9093]
    allow: [cluster]
