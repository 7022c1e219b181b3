{{- define "portguard.hookMetadata" -}}
name: {{ include "portguard.name" . }}-uninstall
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "portguard.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: pre-delete
{{- end -}}

{{- /* The hook's rights exist only while it runs, whether it succeeds or fails. */}}
{{- define "portguard.hookRights" -}}
{{ include "portguard.hookMetadata" . }}
  helm.sh/hook-weight: "-1"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}

{{- if .Values.uninstall.enabled }}
{{- $name := include "portguard.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "portguard.hookRights" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "portguard.hookRights" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "portguard.hookRights" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-uninstall
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-uninstall
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "portguard.hookMetadata" . | nindent 2 }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # A failed Job stays this long, for its log.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "portguard.labels" . | nindent 8 }}
        app.kubernetes.io/component: uninstall
    spec:
      {{- include "portguard.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-uninstall
      restartPolicy: Never
      nodeSelector:
        kubernetes.io/os: linux
      {{- with .Values.uninstall.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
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
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
{{- end }}
