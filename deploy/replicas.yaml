# The servers. They read the Secret `calibfeed`: see docs/deploying.md.
apiVersion: v1
kind: Service
metadata:
  name: calibfeed
spec:
  # Headless: the name gives every ready replica's address, and clients spread over them.
  clusterIP: None
  selector: { app: calibfeed }
  ports:
    - { name: grpc, port: 50051 }
    - { name: metrics, port: 9090 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: calibfeed
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: calibfeed }
  template:
    metadata:
      labels: { app: calibfeed }
    spec:
      # Longer than --drain-seconds.
      terminationGracePeriodSeconds: 30
      # Service links would add CALIBFEED_* variables that are not settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: calibfeed }
      containers:
        - name: server
          image: calibfeed:0.1.0
          args: [serve]
          envFrom:
            - secretRef: { name: calibfeed }
          env:
            - { name: CALIBFEED_LEDGER, value: "redis://:$(VALKEY_PASSWORD)@calibfeed-valkey:6379" }
            - { name: CALIBFEED_METRICS_LISTEN, value: "0.0.0.0:9090" }
            - { name: CALIBFEED_LOG_FORMAT, value: json }
            # The volume holds the cache, and beside it four builds at these limits. Each has an
            # upload, a decompressed file, a table and its checkpoint.
            - { name: CALIBFEED_CACHE_SIZE, value: 20GiB }
            - { name: CALIBFEED_MAX_UPLOAD_BYTES, value: 5GiB }
            - { name: CALIBFEED_MAX_DECOMPRESSED_BYTES, value: 5GiB }
            - { name: CALIBFEED_MAX_TABLE_BYTES, value: 5GiB }
            # Two small and two large builds at this limit fit in the container's, so each fails alone.
            - { name: CALIBFEED_MAX_BUILD_MEMORY, value: 3GiB }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          startupProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 50051 }
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 14Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/calibfeed }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # Tables live in the store, so a new pod may start empty.
        - name: cache
          emptyDir: { sizeLimit: 100Gi }
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: calibfeed
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: calibfeed }
