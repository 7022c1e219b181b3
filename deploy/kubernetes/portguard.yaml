# Generated from deploy/helm/portguard by `make manifest`. Put your own image in; see docs/kubernetes.md.
---
# Source: portguard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "portguard-controller"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
---
# Source: portguard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "portguard"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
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
  name: "portguard"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard-controller
rules:
  - apiGroups: [""]
    resources: [nodes, pods, namespaces, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  # Needed without Calico and Cilium too: only who may ask is told that a resource does not exist.
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources: [ippools]
    verbs: [list, watch]
  - apiGroups: [cilium.io]
    resources: [ciliumnodes]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [ippools.crd.projectcalico.org, ippools.projectcalico.org, ciliumnodes.cilium.io]
    verbs: [watch]
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard
rules:
  # Each daemon asks only for its own Node, which RBAC cannot say.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "portguard-controller"
subjects:
  - kind: ServiceAccount
    name: "portguard-controller"
    namespace: "kube-system"
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "portguard"
subjects:
  - kind: ServiceAccount
    name: "portguard"
    namespace: "kube-system"
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard-controller
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # The index and its shards.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames:
      - portguard-members
      - portguard-members-0
      - portguard-members-1
      - portguard-members-2
      - portguard-members-3
      - portguard-members-4
      - portguard-members-5
      - portguard-members-6
      - portguard-members-7
      - portguard-members-8
      - portguard-members-9
      - portguard-members-10
      - portguard-members-11
      - portguard-members-12
      - portguard-members-13
      - portguard-members-14
      - portguard-members-15
      - portguard-members-16
      - portguard-members-17
      - portguard-members-18
      - portguard-members-19
      - portguard-members-20
      - portguard-members-21
      - portguard-members-22
      - portguard-members-23
      - portguard-members-24
      - portguard-members-25
      - portguard-members-26
      - portguard-members-27
      - portguard-members-28
      - portguard-members-29
      - portguard-members-30
      - portguard-members-31
    verbs: [create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [portguard-members]
    verbs: [get, create, update]
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard-controller
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "portguard-controller"
subjects:
  - kind: ServiceAccount
    name: "portguard-controller"
    namespace: "kube-system"
---
# Source: portguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
  name: portguard
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: "portguard"
subjects:
  - kind: ServiceAccount
    name: "portguard"
    namespace: "kube-system"
---
# Source: portguard/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "portguard"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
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
      serviceAccountName: "portguard"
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
            - name: PORTGUARD_BOOT_UNIT
              value: "on"
            - name: PORTGUARD_HOST_STATE_DIR
              value: "/var/lib/portguard"
            - name: PORTGUARD_HOST_BPFFS
              value: "/sys/fs/bpf"
            - name: PORTGUARD_MEMBERS
              value: published
            - name: PORTGUARD_PUBLICATION
              value: portguard-members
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
            - name: policy
              mountPath: /etc/portguard
              readOnly: true
            # Outside /sys, where the runtime's AppArmor profile forbids writing.
            - name: bpffs
              mountPath: /host/bpffs
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/portguard
            - name: host-etc
              mountPath: /host/etc
            - name: host-systemd
              mountPath: /host/run/systemd
              readOnly: true
      volumes:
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
        # For the boot unit. Not /etc/systemd: on a read-only host that lacks it, the pod could not start.
        - name: host-etc
          hostPath:
            path: /etc
        - name: host-systemd
          hostPath:
            path: /run/systemd
            type: DirectoryOrCreate
---
# Source: portguard/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "portguard-controller"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: controller
      app.kubernetes.io/instance: portguard
      app.kubernetes.io/name: portguard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: portguard
        app.kubernetes.io/name: portguard
    spec:
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: "system-node-critical"
      serviceAccountName: portguard-controller
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: node-role.kubernetes.io/etcd
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
        - key: node.kubernetes.io/not-ready
          operator: Exists
        - key: node.kubernetes.io/network-unavailable
          operator: Exists
        - key: node.cloudprovider.kubernetes.io/uninitialized
          operator: Exists
        - key: node.cilium.io/agent-not-ready
          operator: Exists
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/component: controller
                    app.kubernetes.io/instance: portguard
                    app.kubernetes.io/name: portguard
      containers:
        - name: controller
          image: "localhost/portguard:dev"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [controller, --publication=portguard-members]
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          # It reads the policy for its selectors.
          volumeMounts:
            - name: policy
              mountPath: /etc/portguard
              readOnly: true
      volumes:
        - name: policy
          configMap:
            name: "portguard"
            optional: true
---
# Source: portguard/templates/controller.yaml
# The controller's ConfigMaps belong to this Lease, and so go when it does.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: "portguard-members"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/instance: portguard
    app.kubernetes.io/name: portguard
