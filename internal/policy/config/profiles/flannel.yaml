# Flannel's VXLAN and WireGuard tunnels.
version: 1
rules:
  - name: vxlan
    ports: [8472/udp]
    allow: [nodes, control-plane]
  - name: wireguard
    ports: [51820-51821/udp]
    allow: [nodes, control-plane]
