{{- with .Values.networkPolicy.from }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "rollbox.name" $ }}
  labels: {{- include "rollbox.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "rollbox.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson . }}
      ports:
        - {port: http}
{{- end }}
