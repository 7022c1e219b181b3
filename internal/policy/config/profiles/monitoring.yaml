# Metrics of node-exporter, NodeLocal DNS and MetalLB.
version: 1
rules:
  - name: node-exporter
    ports: [9100]
    allow: [cluster]
  - name: node-local-dns
    ports: [9253]
    allow: [cluster]
  - name: metallb
    ports: [7472, 9120-9121]
    allow: [cluster]
