{{- /* Runs `portguard check` before Helm changes anything, so that a broken policy fails the install or the upgrade. */}}
{{- $own := .Values.existingConfigMap }}
{{- if and (include "portguard.on" .Values.checkPolicy) (not .Values.uninstall.cleanUp) (or (not $own) (lookup "v1" "ConfigMap" .Release.Namespace $own)) }}
{{- $name := print (include "portguard.name" .) "-check" }}
{{- if not $own }}
apiVersion: v1
kind: ConfigMap
{{- include "portguard.policyData" . }}
metadata:
  {{- include "portguard.metadata" (list . $name) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "portguard.metadata" (list . $name) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # A failed Job stays this long, for its log.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels:
        {{- include "portguard.labels" (list . (dict "app.kubernetes.io/component" "check") .Values.podLabels) | nindent 8 }}
    spec:
      {{- include "portguard.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      {{- range $key := list "nodeSelector" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      tolerations:
        {{- include "portguard.startTolerations" . | nindent 8 }}
      containers:
        - name: check
          {{- include "portguard.container" . | nindent 10 }}
          args: [check]
          {{- with .Values.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          # Root with no capabilities, to read the files that the daemon will.
          securityContext:
            {{- set (omit (include "portguard.unprivileged" . | fromYaml) "runAsNonRoot") "runAsUser" 0 | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "portguard.readOnlyMounts" . | nindent 12 }}
      volumes:
        - name: policy
          configMap:
            name: {{ $own | default $name | quote }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
