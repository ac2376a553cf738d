{{- if not .Values.token.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "rollbox.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "rollbox.name" . }}
  labels: {{- include "rollbox.labels" . | nindent 4 }}
data:
  # An upgrade keeps it. It is in hex, like the keys that E2B's SDKs accept.
  token: {{ dig "data" "token" (printf "rbx_%s" (randBytes 32 | sha256sum | trunc 48) | b64enc) $earlier }}
{{- end }}
