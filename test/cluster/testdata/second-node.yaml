# A Node that joins and is never heard from again. Its addresses are the joiner's.
apiVersion: v1
kind: Node
metadata:
  name: second-node
  labels: {kubernetes.io/os: linux}
status:
  conditions: [{type: Ready, status: Unknown}]
  allocatable: {cpu: "2", memory: 2Gi, pods: "110"}
  addresses:
    - {type: InternalIP, address: 198.51.100.7}
    - {type: InternalIP, address: "2001:db8:7::7"}
