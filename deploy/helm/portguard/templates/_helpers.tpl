{{/* The name of every object. It leaves room for "-uninstall" in a Job's 63 characters. */}}
{{- define "portguard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-portguard" .Release.Name) (contains "portguard" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "portguard.labels" -}}
app.kubernetes.io/name: portguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "portguard.selector" -}}
{{ include "portguard.labels" . }}
app.kubernetes.io/component: guard
{{- end -}}

{{- define "portguard.metadata" -}}
name: {{ include "portguard.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "portguard.labels" . | nindent 2 }}
{{- end -}}

{{/* What the guard's container and the hook's have in common. */}}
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

{{/* Where the kubelet finds the endpoints. */}}
{{- define "portguard.probe" -}}
host: 127.0.0.1
port: http
scheme: {{ if .Values.endpoints.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}
{{- end -}}
