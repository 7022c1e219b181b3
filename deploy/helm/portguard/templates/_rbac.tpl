{{/*
Renders a service account and its rights. Takes a dict:
  root            the chart's context
  suffix          is added to the release's name, and to the account's
  clusterRules    rules as text, or nothing
  namespaceRules  the same, for the release's namespace
  annotations     for every object
*/}}
{{- define "portguard.account" -}}
{{- $values := .root.Values }}
{{- $account := include "portguard.suffixed" (list (include "portguard.serviceAccount" .root) .suffix) }}
{{- $name := include "portguard.suffixed" (list (include "portguard.name" .root) .suffix) }}
{{- $annotations := .annotations | default dict }}
{{- if include "portguard.on" ($values.serviceAccount).create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "portguard.metadata" (list .root $account) | nindent 2 }}
  {{- with merge (dict) $annotations (($values.serviceAccount).annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- range $kind, $rules := dict "ClusterRole" .clusterRules "Role" .namespaceRules }}
{{- if and $rules (include "portguard.on" ($values.rbac).create) }}
{{- $metadata := include "portguard.metadata" (list $.root $name) | fromYaml }}
{{- if eq $kind "ClusterRole" }}{{ $_ := unset $metadata "namespace" }}{{ end }}
{{- if $annotations }}{{ $_ := set $metadata "annotations" $annotations }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ quote $account }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end -}}
