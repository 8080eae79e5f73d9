{{- define "walpost.name" -}}
{{ ternary .Release.Name (printf "%s-walpost" .Release.Name) (contains "walpost" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "walpost.selector" -}}
app.kubernetes.io/name: walpost
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "walpost.metadata" -}}
name: {{ include "walpost.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "walpost.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
