{{/*
`helm upgrade --reuse-values` brings an older chart's values.yaml in place of this one's.
So a value that an older chart lacked may be missing, and is read with its default.
*/}}

{{/* The name of every object. It leaves room for "-uninstall" in a Job's 63 characters. */}}
{{- define "portguard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-portguard" .Release.Name) (contains "portguard" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes a name and a suffix, and keeps the two within 63 characters. */}}
{{- define "portguard.suffixed" -}}
{{ trunc (int (sub 63 (len (last .)))) (first .) | trimSuffix "-" }}{{ last . }}
{{- end -}}

{{/* The name of the controller's Lease and ConfigMaps. */}}
{{- define "portguard.publication" -}}
{{ include "portguard.name" . }}-members
{{- end -}}

{{/* The daemons' service account. The controller's and the hook's add a suffix. */}}
{{- define "portguard.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "portguard.name" .) }}
{{- end -}}

{{/* Takes a switch that is on unless it is false, and gives text only if it is on. */}}
{{- define "portguard.on" -}}
{{ if ne (toString .) "false" }}true{{ end }}
{{- end -}}

{{- define "portguard.hasController" -}}
{{ include "portguard.on" (.Values.controller).enabled }}
{{- end -}}

{{/* The policy's mode, or nothing if the chart cannot tell. */}}
{{- define "portguard.mode" -}}
{{- if not .Values.existingConfigMap -}}
{{- $policy := ternary (fromYaml (.Values.policyText | default "")) (.Values.policy | default dict) (not (empty .Values.policyText)) -}}
{{- $policy.mode | default "" -}}
{{- end -}}
{{- end -}}

{{- define "portguard.identity" -}}
app.kubernetes.io/name: portguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "portguard.selector" -}}
{{ include "portguard.identity" . }}
app.kubernetes.io/component: guard
{{- end -}}

{{/* Takes the chart's context and any number of maps. The first to give a label wins. */}}
{{- define "portguard.labels" -}}
{{- $labels := dict -}}
{{- range concat (list (include "portguard.identity" (first .) | fromYaml)) (rest .) (list (first .).Values.commonLabels) | reverse -}}
{{- range $key, $value := . }}{{ $_ := set $labels $key $value }}{{ end -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* Takes the chart's context, a name, and any more labels. */}}
{{- define "portguard.metadata" -}}
name: {{ index . 1 | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "portguard.labels" (prepend (rest (rest .)) (first .)) | nindent 2 }}
{{- end -}}

{{/* What all containers have in common. */}}
{{- define "portguard.container" -}}
{{- with .Values.image -}}
image: {{ ternary (print .repository "@" .digest) (print .repository ":" .tag) (not (empty .digest)) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "portguard.apiServerEnv" -}}
{{- if .Values.apiServer.host -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ quote .Values.apiServer.host }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ quote .Values.apiServer.port }}
{{- end -}}
{{- end -}}

{{/* What their pods have in common. */}}
{{- define "portguard.pod" -}}
hostNetwork: true
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The security context of the controller and the hooks. */}}
{{- define "portguard.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65534
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end -}}

{{/* Takes the chart's context and a list of tolerations, and adds the start-up taint. */}}
{{- define "portguard.tolerations" -}}
{{- $tolerations := last . | default list -}}
{{- with (first .).Values.node.liftTaint }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end -}}
{{- toYaml $tolerations -}}
{{- end -}}

{{/* For a pod that must run before there is a CNI or a lifted taint. Not "everything": it must keep off nodes that are down or drained. */}}
{{- define "portguard.startTolerations" -}}
{{- $tolerations := concat (.Values.uninstall.tolerations | default list) ((.Values.controller).tolerations | default list) -}}
{{- range list "node-role.kubernetes.io/control-plane" "CriticalAddonsOnly" "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" "node.cloudprovider.kubernetes.io/uninitialized" "node.cilium.io/agent-not-ready" -}}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") -}}
{{- end -}}
{{- include "portguard.tolerations" (list . (uniq $tolerations)) -}}
{{- end -}}

{{/* For a pod that only reads the policy. */}}
{{- define "portguard.readOnlyMounts" -}}
{{ include "portguard.policyMount" . }}
{{- range .Values.extraVolumeMounts }}
- {{ set (omit . "mountPropagation") "readOnly" true | toJson }}
{{- end }}
{{- end -}}

{{/* A folder, not a subPath, which the kubelet would never update. */}}
{{- define "portguard.policyMount" -}}
- name: policy
  mountPath: /etc/portguard
  readOnly: true
{{- end -}}

{{/* Optional: without it the pod still starts, and keeps to the last good policy. */}}
{{- define "portguard.policyVolume" -}}
- name: policy
  configMap:
    name: {{ .Values.existingConfigMap | default (include "portguard.name" .) | quote }}
    optional: true
{{- end -}}

{{/* Where the kubelet finds the endpoints. */}}
{{- define "portguard.probe" -}}
host: 127.0.0.1
port: http
scheme: {{ if .Values.endpoints.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}
{{- end -}}
