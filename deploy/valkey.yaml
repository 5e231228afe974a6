# The ledger of claims and build leases. A managed Valkey or Redis may take its place.
apiVersion: v1
kind: Service
metadata:
  name: calibfeed-valkey
spec:
  clusterIP: None
  selector: { app: calibfeed-valkey }
  ports:
    - { name: valkey, port: 6379 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: calibfeed-valkey
spec:
  serviceName: calibfeed-valkey
  replicas: 1
  selector:
    matchLabels: { app: calibfeed-valkey }
  template:
    metadata:
      labels: { app: calibfeed-valkey }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:9.1.0
          # A claim that is lost, to a restart or to eviction, fails its job.
          command: [valkey-server, --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction]
          args: [--requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: calibfeed, key: VALKEY_PASSWORD }
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: 6379 }
            periodSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 2Gi }
