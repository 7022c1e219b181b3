policy:
  zones:
    partners: {files: [partners.txt]}
  rules:
    - {name: private-service, ports: [30081], allow: [cluster, partners]}
policyFiles:
  partners.txt: "# {{ not a template }}\n198.51.100.7\n"
