{{- $full := eq .Values.privilege "full" -}}
{{- $scheme := empty .Values.tls.existingSecret | ternary "HTTP" "HTTPS" -}}
{{- if and .Values.storage.hostPath (not $full) -}}
{{- fail "storage.hostPath needs privilege: full, since the node's directory is root's" -}}
{{- end -}}
{{- if and (eq (toString .Values.settings.isolation) "firecracker") (not $full) -}}
{{- fail "settings.isolation: firecracker needs privilege: full, for /dev/kvm and the jailer" -}}
{{- end -}}
{{- if and (not $full) (semverCompare "<1.33.0-0" .Capabilities.KubeVersion.Version) -}}
{{- fail "privilege: none needs the user namespaces of Kubernetes 1.33. Set privilege: full" -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "rollbox.name" . }}
  labels: {{- include "rollbox.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rollbox.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- include "rollbox.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      # They would set variables that start with ROLLBOX_.
      enableServiceLinks: false
      hostUsers: {{ $full }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      nodeSelector: {{ merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: rollbox
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # A pod that cannot start a sandbox fails with the cause in its log, and never becomes ready.
          args: [sh, -c, "rollbox run --isolation container -- true && exec rollbox serve"]
          env:
            - name: ROLLBOX_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "rollbox.secret" . | quote }}, key: token}
            - {name: ROLLBOX_LISTEN, value: "0.0.0.0:{{ .Values.port }}"}
            {{- if .Values.tls.existingSecret }}
            - {name: ROLLBOX_TLS_CERT, value: /etc/rollbox/tls/tls.crt}
            - {name: ROLLBOX_TLS_KEY, value: /etc/rollbox/tls/tls.key}
            {{- end }}
            {{- range $name, $value := .Values.settings }}
            - {name: ROLLBOX_{{ upper $name }}, value: {{ include "rollbox.setting" $value | toJson }}}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            runAsUser: 0
            {{- if $full }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            # They count only in the pod's user namespace, where they give a sandbox more users than its root.
            capabilities: {drop: [ALL], add: [SETUID, SETGID, SETFCAP]}
            # A sandbox mounts a /proc of its own, which the kernel refuses while parts of this one are covered.
            procMount: Unmasked
            # The runtime's profiles forbid new namespaces and mounts. rollbox filters each sandbox itself.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Not /healthz, which fails during a drain. A restart ends every sandbox, so it is slow to give up.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          lifecycle:
            preStop:
              exec:
                command: [rollbox, host, drain, --force, --timeout, "{{ int .Values.drainSeconds }}"]
          volumeMounts:
            - {name: home, mountPath: /var/lib/rollbox}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/rollbox/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: home
          {{- if .Values.storage.hostPath }}
          hostPath: {path: {{ quote .Values.storage.hostPath }}, type: DirectoryOrCreate}
          {{- else if .Values.storage.sizeLimit }}
          emptyDir: {sizeLimit: {{ quote .Values.storage.sizeLimit }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- if .Values.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote .Values.tls.existingSecret }}}
        {{- end }}
