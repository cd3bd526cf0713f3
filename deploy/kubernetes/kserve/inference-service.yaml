apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: opserve
spec:
  predictor:
    minReplicas: 1
    containers:
      - name: kserve-container
        image: opserve:0.1.0 # as pushed to your registry
        args: [serve, --port=8000]
        ports:
          - { containerPort: 8000, protocol: TCP }
        env:
          - { name: PROTOCOL, value: v2 }
          - { name: OPSERVE_DRAIN_SECONDS, value: "10" }
        resources:
          requests: { cpu: "2", memory: 4Gi }
          limits: { cpu: "2", memory: 4Gi }
        readinessProbe:
          httpGet: { path: /v2/health/ready, port: 8000 }
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          capabilities: { drop: [ALL] }
          seccompProfile: { type: RuntimeDefault }
