version: 1
mode: enforce
fastPath: tc
fallback: nftables
interfaces: ["eth*", bond0]
labels: {tier: control-plane}

zones:
  nodes: [10.0.0.0/24, "fd00::/64", 192.0.2.7, 192.0.2.20-192.0.2.29]
  pods: [10.244.0.0/16]
  monitoring:
    cidrs: [10.9.0.0/16]
    files: [monitoring.txt]
    except: [10.9.66.0/24]
    via: [eth1, "wg*"]
  storage:
    fromNodes: role=storage

rules:
  - name: kubelet
    ports: [10250, 10255/tcp]
    allow: [nodes, pods, monitoring]
  - name: etcd
    ports: [2379-2381/tcp]
    allow: [nodes]
    onNodes: tier=control-plane
    needsListedMembers: true
  - name: overlay
    ports: [4789/udp, ip-proto-4]
    allow: [nodes, 198.51.100.1]
    mode: audit
  - {name: local-only, ports: [10248], allow: []}
  - {name: public, ports: [22, 443], allow: [any]}

profiles: [kubernetes, calico]

kubernetes: {enabled: true}

healthChecks:
  - {name: apiserver, url: "https://127.0.0.1:6443/readyz", ca: ca.crt, cert: client.crt, key: client.key}
