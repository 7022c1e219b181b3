# kOps: kubernetes, its etcd clusters, etcd-manager and metrics.
# Joining needs 3987, 3988 and gossip, and load balancers check 3990: those stay open.
version: 1
profiles: [kubernetes]
rules:
  # Here 2381 is a peer port, not etcd's metrics.
  - name: etcd
    ports: [2381, 2383, 4001-4004]
    allow: [nodes, control-plane]
    needsListedMembers: true
  # Both a metrics port and the peer port of Cilium's etcd.
  - name: etcd-or-metrics
    ports: [2382]
    allow: [cluster]
    needsListedMembers: true
  - name: etcd-manager
    ports: [3991-3992, 3994-3997, 4005-4006]
    allow: [nodes, control-plane]
    needsListedMembers: true
  - name: health
    ports: [3986, 3989]
    allow: [cluster]
  - name: metrics
    ports: [2384, 6942, 9090, 9442, 9965]
    allow: [cluster]
