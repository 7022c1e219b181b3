# OpenShift and OKD: kubernetes, the machine-config server, host services and the overlay.
# Load balancers check 1936 and 6080, and provisioning comes before a Node: those stay open.
version: 1
profiles: [kubernetes]
rules:
  # It hands out a node's credentials. List the internal load balancer among the nodes.
  - name: machine-config
    ports: [22623-22624, 49500]
    allow: [nodes, control-plane]
    needsListedMembers: true
  # openshift-apiserver and the etcd operator are pods. The peer port stays with the machines.
  - name: etcd-clients
    ports: [2379]
    allow: [cluster]
    needsListedMembers: true
  # Without RKE2's join port and portguard's health port.
  - name: host-services
    ports: [9000-9344, 9346-9788, 9790-9999, 9000-9999/udp]
    allow: [cluster]
  - name: control-plane
    ports: [10253-10254, 10357, 17697]
    allow: [cluster]
  - name: overlay
    ports: [4789/udp, 6081/udp]
    allow: [nodes, control-plane]
  - name: ipsec
    ports: [500/udp, 4500/udp]
    allow: [nodes, control-plane]
