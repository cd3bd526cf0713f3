apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: opserve
spec:
  predictor:
    minReplicas: 1
    enableServiceLinks: false # a Service named opserve would set OPSERVE_PORT to tcp://...
    terminationGracePeriodSeconds: 110 # the drain, the deadline and an idle download
    model:
      runtime: opserve
      modelFormat: { name: onnx }
      protocolVersion: v2
      # A folder of models, which KServe puts at /mnt/models. For the ops alone, drop it and `env`.
      storageUri: pvc://opserve-models/
      env:
        - { name: OPSERVE_MODELS, value: /mnt/models }
