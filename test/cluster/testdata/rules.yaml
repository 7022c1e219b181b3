policy:
  zones:
    partners: {files: [partners.txt]}
  rules:
    - {name: private-service, ports: [30081], allow: [cluster, partners]}
    - {name: node-etcd, ports: [2379-2380], allow: [nodes]}
policyFiles:
  partners.txt: "# {{ not a template }}\n198.51.100.7\n"
