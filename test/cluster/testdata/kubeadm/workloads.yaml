# One server on the control plane's node, and one client on the worker.
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  nodeName: control
  automountServiceAccountToken: false
  containers: [{name: web, image: "localhost/workload:test", args: [serve]}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: worker
  automountServiceAccountToken: false
  containers: [{name: client, image: "localhost/workload:test", args: [serve]}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080, nodePort: 30080}]
