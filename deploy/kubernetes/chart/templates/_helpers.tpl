{{/* Short enough for the Services' suffixes. */}}
{{- define "rollbox.name" -}}
{{- contains "rollbox" .Release.Name | ternary .Release.Name (printf "%s-rollbox" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "rollbox.selector" -}}
app.kubernetes.io/name: rollbox
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "rollbox.labels" -}}
{{ include "rollbox.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "rollbox.secret" -}}
{{- .Values.token.existingSecret | default (include "rollbox.name" .) -}}
{{- end -}}

{{/* A setting as a variable. Helm would print a large number as 1e+06, and Kubernetes expands $(NAME). */}}
{{- define "rollbox.setting" -}}
{{- if kindIs "slice" . -}}
{{- join "," . | replace "$" "$$" -}}
{{- else if kindIs "string" . -}}
{{- replace "$" "$$" . -}}
{{- else -}}
{{- toJson . -}}
{{- end -}}
{{- end -}}
