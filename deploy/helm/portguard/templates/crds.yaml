{{- with .Values.nodeGuardPolicy }}
{{- if and .name (not (include "portguard.hasController" $)) }}
{{- fail "nodeGuardPolicy.name needs controller.enabled: the controller rolls the policy out" }}
{{- end }}
{{- if and .name (include "portguard.on" .installCRDs) }}
{{ $.Files.Get "crds.yaml" }}
{{- end }}
{{- end }}
