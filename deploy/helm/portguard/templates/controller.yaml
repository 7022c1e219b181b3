{{- if include "portguard.hasController" . }}
{{- $controller := .Values.controller | default dict }}
{{- $selector := set (include "portguard.identity" . | fromYaml) "app.kubernetes.io/component" "controller" }}
{{- /* It must run before there is a CNI or a lifted taint. Not "everything": it must keep off nodes that are down or drained. */}}
{{- $tolerations := concat (.Values.uninstall.tolerations | default list) ($controller.tolerations | default list) }}
{{- range list "node-role.kubernetes.io/control-plane" "CriticalAddonsOnly" "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" "node.cloudprovider.kubernetes.io/uninitialized" "node.cilium.io/agent-not-ready" }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "portguard.metadata" (list . (include "portguard.suffixed" (list (include "portguard.name" .) "-controller"))) | nindent 2 }}
spec:
  replicas: {{ $controller.replicas | default 2 }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "portguard.labels" (list . $selector .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "portguard.pod" . | nindent 6 }}
      serviceAccountName: {{ include "portguard.suffixed" (list (include "portguard.serviceAccount" .) "-controller") }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") ($controller.nodeSelector | default dict) | toYaml | nindent 8 }}
      tolerations:
        {{- include "portguard.tolerations" (list . (uniq $tolerations)) | nindent 8 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- toYaml $selector | nindent 20 }}
      containers:
        - name: controller
          {{- include "portguard.container" . | nindent 10 }}
          args: [controller, --publication={{ include "portguard.publication" . }}]
          {{- with include "portguard.apiServerEnv" . }}
          env:
            {{- . | nindent 12 }}
          {{- end }}
          resources:
            {{- $controller.resources | default (dict "requests" (dict "cpu" "10m" "memory" "64Mi")) | toYaml | nindent 12 }}
          securityContext:
            {{- include "portguard.unprivileged" . | nindent 12 }}
          # It reads the policy for its selectors.
          volumeMounts:
            {{- include "portguard.policyMount" . | nindent 12 }}
            {{- range .Values.extraVolumeMounts }}
            - {{ set (omit . "mountPropagation") "readOnly" true | toJson }}
            {{- end }}
      volumes:
        {{- include "portguard.policyVolume" . | nindent 8 }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
# The controller's ConfigMaps belong to this Lease, and so go when it does.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "portguard.metadata" (list . (include "portguard.publication" .)) | nindent 2 }}
{{- end }}
