apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "edic.labels" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "edic.labels" . }}
  template:
    metadata:
      labels: {{ include "edic.labels" . }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      # A service named edic would otherwise set EDIC_* variables of its own.
      enableServiceLinks: false
      # The drain's delay and timeout, and a margin.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: edic
          image: {{ required "set image" .Values.image | quote }}
          env:
            - {name: EDIC_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: EDIC_API_KEY_FILE, value: /keys/keys}
            - {name: EDIC_DRAIN_DELAY, value: "5"}
            - {name: EDIC_DRAIN_TIMEOUT, value: {{ quote .Values.drainSeconds }}}
            {{- if .Values.tlsSecret }}
            - {name: EDIC_TLS_CERT, value: /tls/tls.crt}
            - {name: EDIC_TLS_KEY, value: /tls/tls.key}
            {{- end }}
            {{- if .Values.bundleVolume }}
            - {name: EDIC_MODEL, value: /bundle}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
            {{- end }}
          ports:
            - {name: api, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: keys, mountPath: /keys, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.bundleVolume }}
            - {name: bundle, mountPath: /bundle, readOnly: true}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: keys, secret: {secretName: {{ required "set keySecret" .Values.keySecret | quote }}}}
        {{- with .Values.bundleVolume }}
        - {{ merge (dict "name" "bundle") . | toJson }}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
