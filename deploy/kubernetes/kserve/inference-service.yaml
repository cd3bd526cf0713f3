apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: opserve
spec:
  predictor:
    minReplicas: 1
    enableServiceLinks: false # a Service named opserve would set OPSERVE_PORT to tcp://...
    terminationGracePeriodSeconds: 110 # the drain, the deadline and an idle download
    containers:
      - name: kserve-container
        image: opserve:0.1.0 # as pushed to your registry
        args: [serve, --port=8000]
        ports:
          - { containerPort: 8000, protocol: TCP }
        env:
          - { name: PROTOCOL, value: v2 }
          - { name: OPSERVE_DRAIN_SECONDS, value: "10" }
          - { name: OPSERVE_MAX_DISK_BYTES, value: "32000000000" }
          - name: OPSERVE_API_KEY
            valueFrom:
              secretKeyRef: { name: opserve, key: api-key, optional: true }
        resources:
          requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 32Gi }
          limits: { cpu: "2", memory: 4Gi }
        readinessProbe:
          httpGet: { path: /v2/health/ready, port: 8000 }
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          capabilities: { drop: [ALL] }
          seccompProfile: { type: RuntimeDefault }
