# etcd's client, peer and metrics ports.
version: 1
rules:
  - name: members
    ports: [2379-2380]
    allow: [nodes, control-plane]
    needsListedMembers: true
  - name: metrics
    ports: [2381]
    allow: [cluster]
