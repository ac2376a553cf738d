{{- /*
A sandbox is on one host, so only requests that stand alone may go to any. The other two Services keep a pod that
is draining, since its sandboxes' clients still need it.
*/ -}}
{{- $kinds := dict
  "" (dict)
  "-local" (dict "internalTrafficPolicy" "Local" "publishNotReadyAddresses" true)
  "-hosts" (dict "clusterIP" "None" "publishNotReadyAddresses" true) }}
{{- range $suffix, $spec := $kinds }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rollbox.name" $ }}{{ $suffix }}
  labels: {{- include "rollbox.labels" $ | nindent 4 }}
spec:
  {{- with $spec }}{{ toYaml . | nindent 2 }}{{ end }}
  selector: {{- include "rollbox.selector" $ | nindent 4 }}
  ports:
    - {name: http, port: {{ $.Values.port }}, targetPort: http}
{{- end }}
