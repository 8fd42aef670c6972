apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "edic.labels" . }}
spec:
  selector: {{ include "edic.labels" . }}
  ports:
    - {name: api, port: 8080, targetPort: api}
