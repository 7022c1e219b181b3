# What nodeGuardPolicy.name=nodes adds to the chart's rights. test/chart keeps the two alike.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: follower}
rules:
  - {apiGroups: [portguard.internal], resources: [nodeguardpolicies], resourceNames: [nodes], verbs: [get]}
  - {apiGroups: [portguard.internal], resources: [nodeguardstates], verbs: [get, list, watch, create]}
  - {apiGroups: [portguard.internal], resources: [nodeguardstates/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: follower}
roleRef: {kind: ClusterRole, name: follower}
subjects: [{kind: ServiceAccount, name: portguard, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: rollouts}
rules:
  - {apiGroups: [portguard.internal], resources: [nodeguardpolicies], verbs: [list, watch]}
  - {apiGroups: [portguard.internal], resources: [nodeguardpolicies/status], verbs: [patch]}
  - {apiGroups: [portguard.internal], resources: [nodeguardstates], verbs: [list, watch, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: rollouts}
roleRef: {kind: ClusterRole, name: rollouts}
subjects: [{kind: ServiceAccount, name: portguard-controller, namespace: kube-system}]
