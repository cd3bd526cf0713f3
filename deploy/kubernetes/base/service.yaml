apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: { app.kubernetes.io/name: opserve }
  ports:
    - { name: http, port: 8000, targetPort: http }
