# Required: an image built from the project's Dockerfile. An offline target starts fastest.
image: ""
imagePullSecrets: []
# Required: a Secret whose entry `keys` has one API key on each line.
keySecret: ""
# A Secret of type kubernetes.io/tls, to serve TLS.
tlsSecret: ""
# Further settings, such as EDIC_PRESET: strict.
env: {}
# A volume with a bundle of your own, such as {persistentVolumeClaim: {claimName: bundle}}.
bundleVolume: {}
# How long open requests get when a pod stops.
drainSeconds: 25
podAnnotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}

# For a GPU, add nvidia.com/gpu: 1 to the limits.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 6Gi}
nodeSelector: {}
tolerations: []

# Used when autoscaling is off.
replicas: 2
autoscaling:
  # It needs edic_queue_depth in the custom metrics API, as prometheus-adapter gives it.
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Jobs that wait for the model, on the average replica.
  queueDepth: 4
