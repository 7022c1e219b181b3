{{- /* What it takes to learn the members: the controller's rights or, with none, each daemon's. */}}
{{- define "portguard.watchRules" }}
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
{{- end }}

{{- define "portguard.daemonRules" }}
{{- if include "portguard.hasController" . }}
# Each daemon asks only for its own Node, which RBAC cannot say.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
{{- else }}
{{- include "portguard.watchRules" . }}
{{- end }}
{{- with (.Values.nodeGuardPolicy).name }}
- apiGroups: [portguard.internal]
  resources: [nodeguardpolicies]
  resourceNames: [{{ quote . }}]
  verbs: [get]
- apiGroups: [portguard.internal]
  resources: [nodeguardstates]
  verbs: [get, list, watch, create]
- apiGroups: [portguard.internal]
  resources: [nodeguardstates/status]
  verbs: [patch]
{{- end }}
{{- if .Values.node.condition }}
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
{{- end }}
{{- if .Values.node.liftTaint }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [patch]
{{- end }}
{{- if .Values.node.events }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}
{{- end }}

{{- define "portguard.controllerRules" }}
{{- include "portguard.watchRules" . }}
{{- if (.Values.nodeGuardPolicy).name }}
- apiGroups: [portguard.internal]
  resources: [nodeguardpolicies]
  verbs: [list, watch]
- apiGroups: [portguard.internal]
  resources: [nodeguardpolicies/status]
  verbs: [patch]
- apiGroups: [portguard.internal]
  resources: [nodeguardstates]
  verbs: [list, watch, patch, delete]
{{- end }}
{{- end }}

{{- define "portguard.subscriberRules" }}
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
{{- end }}

{{- define "portguard.publisherRules" }}
{{- $publication := include "portguard.publication" . }}
{{- include "portguard.subscriberRules" . }}
# The index and its shards.
- apiGroups: [""]
  resources: [configmaps]
  resourceNames:
    - {{ $publication }}
    {{- range until 32 }}
    - {{ $publication }}-{{ . }}
    {{- end }}
  verbs: [create, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ $publication }}]
  verbs: [get, create, update]
{{- end }}

{{- $daemon := dict "root" . "suffix" "" "clusterRules" (include "portguard.daemonRules" .) }}
{{- if include "portguard.hasController" . }}
{{- $_ := set $daemon "namespaceRules" (include "portguard.subscriberRules" .) }}
{{- include "portguard.account" (dict "root" . "suffix" "-controller" "clusterRules" (include "portguard.controllerRules" .) "namespaceRules" (include "portguard.publisherRules" .)) }}
{{- end }}
{{- include "portguard.account" $daemon }}
