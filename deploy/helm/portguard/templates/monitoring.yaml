{{- if .Values.podMonitor.enabled }}
{{- if .Values.endpoints.loopbackOnly }}
{{- fail "podMonitor.enabled needs endpoints.loopbackOnly=false, or Prometheus cannot connect; add a rule for the port to keep outsiders off it" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "portguard.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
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
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "portguard.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "alerts.yaml" | required "alerts.yaml is missing from the chart" | nindent 2 }}
{{- end }}
