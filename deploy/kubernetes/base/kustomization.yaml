apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, disruption-budget.yaml]
labels:
  - pairs: { app.kubernetes.io/name: opserve }
    includeSelectors: true
images:
  # Build the Dockerfile, push it, and set newName to your registry.
  - { name: opserve, newTag: 0.1.0 }
