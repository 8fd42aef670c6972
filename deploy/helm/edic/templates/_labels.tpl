{{- define "edic.labels" -}}
{app.kubernetes.io/name: edic, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
{{- end }}
