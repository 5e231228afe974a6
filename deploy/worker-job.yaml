# Four ranks that print the rows they get. Put your quantizer's image and command in their place.
apiVersion: batch/v1
kind: Job
metadata:
  name: calibfeed-workers
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: calibfeed:0.1.0
          command: [python, /src/examples/worker.py]
          env:
            - { name: CALIBFEED_SERVER, value: "calibfeed:50051" }
            - name: CALIBFEED_AUTH_TOKEN
              valueFrom:
                secretKeyRef: { name: calibfeed, key: CALIBFEED_AUTH_TOKEN }
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: WORLD_SIZE, value: "4" }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
