# The kubelet, kube-proxy's metrics, the controllers, the scheduler and etcd.
# The API server, kube-proxy's health port 10256 and NodePorts stay open.
version: 1
profiles: [etcd]
rules:
  # Health, the API and the read-only API.
  - name: kubelet
    ports: [10248, 10250, 10255]
    allow: [cluster]
  - name: kube-proxy
    ports: [10249]
    allow: [cluster]
  # The scheduler and the controller managers, on their old and present ports.
  - name: controllers
    ports: [10251-10252, 10257-10259]
    allow: [cluster]
