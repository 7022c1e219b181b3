---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: portguard, namespace: kube-system}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: portguard-controller, namespace: kube-system}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: portguard}, rules: [
  {apiGroups: [""], resources: [nodes], verbs: [list, watch]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: portguard},
  roleRef: {kind: ClusterRole, name: portguard}, subjects: [{kind: ServiceAccount, name: portguard, namespace: kube-system}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: portguard, namespace: kube-system}, rules: [
  {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: portguard, namespace: kube-system},
  roleRef: {kind: Role, name: portguard}, subjects: [{kind: ServiceAccount, name: portguard, namespace: kube-system}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: portguard-controller}, rules: [
  {apiGroups: [""], resources: [nodes, pods, namespaces], verbs: [list, watch]},
  {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [list, watch]},
  {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]},
  {apiGroups: [crd.projectcalico.org, projectcalico.org], resources: [ippools], verbs: [list, watch]},
  {apiGroups: [cilium.io], resources: [ciliumnodes], verbs: [list, watch]},
  {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [watch],
    resourceNames: [ippools.crd.projectcalico.org, ippools.projectcalico.org, ciliumnodes.cilium.io]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: portguard-controller},
  roleRef: {kind: ClusterRole, name: portguard-controller}, subjects: [{kind: ServiceAccount, name: portguard-controller, namespace: kube-system}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: portguard-controller, namespace: kube-system}, rules: [
  {apiGroups: [""], resources: [configmaps], verbs: [list, watch]},
  {apiGroups: [""], resources: [configmaps], verbs: [create, patch], resourceNames: [portguard-members, portguard-members-0, portguard-members-1, portguard-members-2, portguard-members-3, portguard-members-4, portguard-members-5, portguard-members-6, portguard-members-7, portguard-members-8, portguard-members-9, portguard-members-10, portguard-members-11, portguard-members-12, portguard-members-13, portguard-members-14, portguard-members-15, portguard-members-16, portguard-members-17, portguard-members-18, portguard-members-19, portguard-members-20, portguard-members-21, portguard-members-22, portguard-members-23, portguard-members-24, portguard-members-25, portguard-members-26, portguard-members-27, portguard-members-28, portguard-members-29, portguard-members-30, portguard-members-31]},
  {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], resourceNames: [portguard-members]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: portguard-controller, namespace: kube-system},
  roleRef: {kind: Role, name: portguard-controller}, subjects: [{kind: ServiceAccount, name: portguard-controller, namespace: kube-system}]}
