# Generated from deploy/helm/portguard by `make manifest`. Put your own image in; see docs/kubernetes.md.
---
# Source: portguard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: portguard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: portguard
    app.kubernetes.io/instance: "portguard"
---
# Source: portguard/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
data:
  config.yaml: |
    kubernetes:
      enabled: true
    mode: enforce
    profiles:
    - kubernetes
    version: 1
metadata:
  name: portguard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: portguard
    app.kubernetes.io/instance: "portguard"
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: portguard
  labels:
    app.kubernetes.io/name: portguard
    app.kubernetes.io/instance: "portguard"
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  # Needed without Calico and Cilium too: only who may ask is told that a resource does not exist.
  - apiGroups: [crd.projectcalico.org]
    resources: [ippools]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnodes]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [ippools.crd.projectcalico.org, ciliumnodes.cilium.io]
    verbs: [watch]
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: portguard
  labels:
    app.kubernetes.io/name: portguard
    app.kubernetes.io/instance: "portguard"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: portguard
subjects:
  - kind: ServiceAccount
    name: portguard
    namespace: "kube-system"
---
# Source: portguard/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: portguard
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: portguard
    app.kubernetes.io/instance: "portguard"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: portguard
      app.kubernetes.io/instance: "portguard"
      app.kubernetes.io/component: guard
  # No surge: a node has one writer, and the kernel enforces between two pods.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: guard
        app.kubernetes.io/instance: portguard
        app.kubernetes.io/name: portguard
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      serviceAccountName: portguard
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: portguard
          image: "localhost/portguard:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [run]
          # Variables, not flags, so that `kubectl exec ... portguard status` has them too.
          env:
            - name: PORTGUARD_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PORTGUARD_BPFFS
              value: /host/bpffs
            - name: PORTGUARD_LISTEN
              value: "127.0.0.1:9789"
          ports:
            - name: http
              containerPort: 9789
          # A very large zone takes a while to load.
          startupProbe:
            httpGet:
              path: /healthz
              host: 127.0.0.1
              port: http
              scheme: HTTP
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              host: 127.0.0.1
              port: http
              scheme: HTTP
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              host: 127.0.0.1
              port: http
              scheme: HTTP
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true
          volumeMounts:
            # A folder, not a subPath, which the kubelet would never update.
            - name: policy
              mountPath: /etc/portguard
              readOnly: true
            # Outside /sys, where the runtime's AppArmor profile forbids writing.
            - name: bpffs
              mountPath: /host/bpffs
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/portguard
      volumes:
        # Optional: without it the pod still starts, and enforces the last good policy.
        - name: policy
          configMap:
            name: "portguard"
            optional: true
        - name: bpffs
          hostPath:
            path: "/sys/fs/bpf"
            type: Directory
        - name: state
          hostPath:
            path: "/var/lib/portguard"
            type: DirectoryOrCreate
