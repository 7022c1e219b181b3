{{- define "portguard.hookRules" }}
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [{{ include "portguard.name" . | quote }}]
  verbs: [get, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}

{{- if .Values.uninstall.enabled }}
{{- $name := include "portguard.name" . }}
{{- /* The hook's rights go when it ends. Before Helm 3.19 they stay if it fails. */}}
{{- $whileItRuns := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- include "portguard.account" (dict "root" . "suffix" "-uninstall" "namespaceRules" (include "portguard.hookRules" .) "annotations" $whileItRuns) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "portguard.metadata" (list . (print $name "-uninstall")) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # A failed Job stays this long, for its log.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "portguard.labels" (list . (dict "app.kubernetes.io/component" "uninstall")) | nindent 8 }}
    spec:
      {{- include "portguard.pod" . | nindent 6 }}
      serviceAccountName: {{ include "portguard.suffixed" (list (include "portguard.serviceAccount" .) "-uninstall") }}
      restartPolicy: Never
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        {{- include "portguard.tolerations" (list . .Values.uninstall.tolerations) | nindent 8 }}
      containers:
        - name: uninstall
          {{- include "portguard.container" . | nindent 10 }}
          args:
            - uninstall
            - cluster
            - --namespace={{ .Release.Namespace }}
            - --daemonset={{ $name }}
            - --timeout={{ .Values.uninstall.timeout }}
          {{- with include "portguard.apiServerEnv" . }}
          env:
            {{- . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "portguard.unprivileged" . | nindent 12 }}
{{- end }}
