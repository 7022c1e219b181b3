# The Docker API and Swarm.
version: 1
rules:
  # No authentication: whoever reaches it is root.
  - name: plain-api
    ports: [2375]
    allow: []
  - name: tls-api
    ports: [2376]
    allow: [nodes, control-plane]
  # Kubernetes knows nothing of these machines.
  - name: swarm
    ports: [2377, 7946, 7946/udp, 4789/udp]
    allow: [nodes, control-plane]
    needsListedMembers: true
