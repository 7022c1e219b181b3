{{- $name := include "portguard.name" . }}
{{- if .Values.podMonitor.enabled }}
{{- if .Values.endpoints.loopbackOnly }}
{{- fail "podMonitor.enabled needs endpoints.loopbackOnly=false, or Prometheus cannot connect; add a rule for the port to keep outsiders off it" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "portguard.metadata" (list . $name .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "portguard.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      {{- if .Values.endpoints.tlsSecret }}
      scheme: https
      tlsConfig:
        {{- toYaml (.Values.podMonitor.tlsConfig | default dict) | nindent 8 }}
      {{- end }}
      relabelings:
        - targetLabel: job
          replacement: portguard
        - targetLabel: node
          sourceLabels: [__meta_kubernetes_pod_node_name]
        {{- with .Values.podMonitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        # Last, since the alerts depend on it.
        - targetLabel: helm_release
          replacement: {{ quote $name }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "portguard.metadata" (list . $name .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- $alerts := .Files.Get "alerts.yaml" | required "alerts.yaml is missing from the chart" | fromYaml }}
  {{- range $alerts.groups }}
  {{- $_ := set . "name" $name }}
  {{- range .rules }}
  {{- $_ := set .labels "helm_release" $name }}
  {{- /* Only the chart's own PodMonitor is known to label the series. */}}
  {{- if $.Values.podMonitor.enabled }}
  {{- $braced := regexReplaceAll `\b(portguard_\w+)([^\w{]|$)` .expr "${1}{}${2}" }}
  {{- $_ := set . "expr" (regexReplaceAll `\b(portguard_\w+|up)\{` $braced (printf "${1}{helm_release=%q, " $name) | replace ", }" "}") }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
