# A Ray cluster of 16 cores for large builds. It needs the KubeRay operator: see docs/deploying.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: calibfeed-ray
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    # It maps nothing, since all chunks and results pass through it.
    rayStartParams: { num-cpus: "0" }
    template:
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
        containers:
          - name: ray-head
            image: calibfeed-ray:0.1.0
            env:
              - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              - { name: RAY_AUTH_MODE, value: token }
              # With gRPC's fork handlers, the Ray Client proxy fails some connections.
              - { name: GRPC_ENABLE_FORK_SUPPORT, value: "0" }
              - name: RAY_AUTH_TOKEN
                valueFrom: { secretKeyRef: { name: calibfeed-ray, key: RAY_AUTH_TOKEN } }
            # The Service calibfeed-ray-head-svc gets these.
            ports:
              - { name: gcs-server, containerPort: 6379 }
              - { name: dashboard, containerPort: 8265 }
              - { name: client, containerPort: 10001 }
            resources:
              requests: { cpu: "2", memory: 4Gi }
              limits: { memory: 4Gi }
  workerGroupSpecs:
    - groupName: map
      replicas: 2
      minReplicas: 1
      maxReplicas: 32
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
          containers:
            - name: ray-worker
              image: calibfeed-ray:0.1.0
              # Ray's token, and the workers' own credentials for the Hub and S3.
              envFrom:
                - secretRef: { name: calibfeed-ray }
              env:
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
                - { name: RAY_AUTH_MODE, value: token }
              # Each core loads the tokenizer, and Ray takes 30% of the memory for its object store.
              resources:
                requests: { cpu: "8", memory: 16Gi }
                limits: { cpu: "8", memory: 16Gi }
