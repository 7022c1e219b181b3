{{- $endpoints := .Values.endpoints }}
{{- $bootUnit := include "portguard.on" .Values.host.bootUnit }}
{{- $cleanUp := .Values.uninstall.cleanUp }}
{{- if and $endpoints.metricsClientAuth (not $endpoints.tlsSecret) }}
{{- fail "endpoints.metricsClientAuth needs endpoints.tlsSecret, a Secret with tls.crt, tls.key and ca.crt" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "portguard.metadata" (list . (include "portguard.name" .)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "portguard.selector" . | nindent 6 }}
  # No surge: a node has one writer, and the kernel enforces between two pods.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ if $cleanUp }}100%{{ else }}{{ .Values.maxUnavailable }}{{ end }}
  template:
    metadata:
      labels:
        {{- include "portguard.labels" (list . (include "portguard.selector" . | fromYaml) .Values.podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "portguard.pod" . | nindent 6 }}
      serviceAccountName: {{ include "portguard.serviceAccount" . | quote }}
      {{- range $key := list "nodeSelector" "affinity" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: portguard
          {{- include "portguard.container" . | nindent 10 }}
          args: {{ if $cleanUp }}[uninstall, node]{{ else }}[run]{{ end }}
          # Variables, not flags, so that `kubectl exec ... portguard status` has them too.
          env:
            - name: PORTGUARD_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PORTGUARD_BPFFS
              value: /host/bpffs
            - name: PORTGUARD_BOOT_UNIT
              value: "{{ if $bootUnit }}on{{ else }}off{{ end }}"
            {{- if $bootUnit }}
            {{- /* Kubernetes would expand $(NAME). */}}
            - name: PORTGUARD_HOST_STATE_DIR
              value: {{ .Values.host.stateDir | replace "$" "$$" | quote }}
            - name: PORTGUARD_HOST_BPFFS
              value: {{ .Values.host.bpffs | replace "$" "$$" | quote }}
            {{- end }}
            {{- if include "portguard.hasController" . }}
            - name: PORTGUARD_MEMBERS
              value: published
            - name: PORTGUARD_PUBLICATION
              value: {{ include "portguard.publication" . }}
            {{- end }}
            {{- with (.Values.nodeGuardPolicy).name }}
            - name: PORTGUARD_POLICY
              value: {{ quote . }}
            {{- end }}
            - name: PORTGUARD_LISTEN
              value: "{{ if $endpoints.loopbackOnly }}127.0.0.1{{ end }}:{{ $endpoints.port }}"
            {{- if $endpoints.tlsSecret }}
            - name: PORTGUARD_TLS_CERT
              value: /etc/portguard-tls/tls.crt
            - name: PORTGUARD_TLS_KEY
              value: /etc/portguard-tls/tls.key
            {{- end }}
            {{- if $endpoints.metricsClientAuth }}
            - name: PORTGUARD_METRICS_CLIENT_CA
              value: /etc/portguard-tls/ca.crt
            {{- end }}
            {{- if .Values.node.condition }}
            - name: PORTGUARD_NODE_CONDITION
              value: "true"
            {{- end }}
            {{- if .Values.node.events }}
            - name: PORTGUARD_NODE_EVENTS
              value: "true"
            {{- end }}
            {{- with .Values.node.liftTaint }}
            - name: PORTGUARD_LIFT_TAINT
              value: {{ quote . }}
            {{- end }}
            {{- with include "portguard.apiServerEnv" . }}
            {{- . | nindent 12 }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ $endpoints.port }}
          # A very large zone takes a while to load.
          startupProbe:
            httpGet:
              path: /healthz
              {{- include "portguard.probe" . | nindent 14 }}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              {{- include "portguard.probe" . | nindent 14 }}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              {{- include "portguard.probe" . | nindent 14 }}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ toJson .Values.capabilities }}
            seccompProfile:
              type: RuntimeDefault
            # SELinux keeps the usual container type out of the host's folders.
            seLinuxOptions:
              type: spc_t
            {{- end }}
          volumeMounts:
            {{- include "portguard.policyMount" . | nindent 12 }}
            # Outside /sys, where the runtime's AppArmor profile forbids writing.
            - name: bpffs
              mountPath: /host/bpffs
              mountPropagation: HostToContainer
            - name: state
              mountPath: /var/lib/portguard
            {{- if $bootUnit }}
            - name: host-etc
              mountPath: /host/etc
            - name: host-systemd
              mountPath: /host/run/systemd
              readOnly: true
            {{- end }}
            {{- if $endpoints.tlsSecret }}
            - name: tls
              mountPath: /etc/portguard-tls
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "portguard.policyVolume" . | nindent 8 }}
        - name: bpffs
          hostPath:
            path: {{ quote .Values.host.bpffs }}
            type: Directory
        - name: state
          hostPath:
            path: {{ quote .Values.host.stateDir }}
            type: DirectoryOrCreate
        {{- if $bootUnit }}
        # For the boot unit. Not /etc/systemd: on a read-only host that lacks it, the pod could not start.
        - name: host-etc
          hostPath:
            path: /etc
        - name: host-systemd
          hostPath:
            path: /run/systemd
            type: DirectoryOrCreate
        {{- end }}
        {{- with $endpoints.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
