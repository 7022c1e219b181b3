apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  automountServiceAccountToken: false
  containers: [{name: web, image: "localhost/workload:test", args: [serve]}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  automountServiceAccountToken: false
  containers: [{name: client, image: "localhost/workload:test"}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports:
    - {name: public, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: private, port: 81, targetPort: 8080, nodePort: 30081}
---
# An application's own etcd, on a port that the node guards.
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  clusterIP: 10.96.0.79
  selector: {app: web}
  ports: [{port: 2379, targetPort: 8080}]
