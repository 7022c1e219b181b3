{{- if include "portguard.hasController" . }}
{{- $controller := .Values.controller | default dict }}
{{- $selector := set (include "portguard.identity" . | fromYaml) "app.kubernetes.io/component" "controller" }}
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
        {{- include "portguard.startTolerations" . | nindent 8 }}
      affinity:
        {{- if (.Values.nodeGuardPolicy).name }}
        # It dials the kubelets during a roll-out, and a policy may admit only the control plane to them.
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
        {{- end }}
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
            {{- include "portguard.readOnlyMounts" . | nindent 12 }}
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
