# A trial on any cluster: the real routers and index in front of three simulated workers.
# It needs no GPU and no download. Add --set router.image.repository=YOUR_IMAGE.
router:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

models:
  sim:
    model: sim
    simulated: true
    replicas: 3
    resources:
      requests: {cpu: 100m, memory: 256Mi}

index:
  maxMemory: 128Mi
  resources:
    requests: {cpu: 50m}
