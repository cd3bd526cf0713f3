# Takes the models from your PersistentVolumeClaim opserve-models, which every node must be able to read.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: opserve
      spec:
        template:
          spec:
            volumes:
              - name: models
                configMap: null
                persistentVolumeClaim: { claimName: opserve-models, readOnly: true }
