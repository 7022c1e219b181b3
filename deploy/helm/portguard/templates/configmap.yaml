{{/* The policy and its files, as the keys of a ConfigMap. */}}
{{- define "portguard.policyData" }}
{{- $files := deepCopy (.Values.policyFiles | default dict) }}
{{- if hasKey $files "config.yaml" }}
{{- fail "policyFiles must not hold config.yaml: give the policy itself as policy or policyText" }}
{{- end }}
{{- $_ := set $files "config.yaml" (.Values.policyText | default (printf "%s\n" (toYaml .Values.policy))) }}
{{- /* Text that YAML or Helm would alter (UTF-16, Latin-1, Helm's own marker) travels as bytes. */}}
{{- $binary := dict }}
{{- range $name, $text := $files }}
{{- if regexMatch `\x00|\x{FFFD}|<no value>` $text }}
{{- $_ := set $binary $name (b64enc $text) }}
{{- $_ := unset $files $name }}
{{- end }}
{{- end }}
{{- with $files }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $binary }}
binaryData:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- $mode := (.Values.policy).mode | default "enforce" }}
{{- if and (ne $mode "enforce") (ne $mode (include "portguard.mode" .)) }}
{{- fail (printf "policy.mode=%s would be ignored, since policyText or existingConfigMap replaces policy: write the mode in that file, and set policy.mode=null" $mode) }}
{{- end }}
{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
{{- include "portguard.policyData" . }}
metadata:
  {{- include "portguard.metadata" (list . (include "portguard.name" .)) | nindent 2 }}
{{- end }}
