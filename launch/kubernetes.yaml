# Two nodes of eight GPUs as an indexed Job, for Kubernetes 1.31 or later. It has not run on a cluster.
# Set the image and the arguments; `completions`, `parallelism` and NODES must agree.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: accel-trainer
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
# Gives each pod a name by which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: accel-trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: accel-trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: accel-trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 8
  podReplacementPolicy: Failed
  # When one pod is evicted, all save and exit with 75, and all are started again.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    spec:
      subdomain: accel-trainer
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # Or each start would change the owner of every file on the volume.
      containers:
        - name: trainer
          image: accel-trainer
          args: [lm, --data.path, /shared/corpus, --batch-size, "512", --out, /shared/runs/lm]
          env:
            - {name: NODES, value: "2"}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: MASTER_ADDR, value: accel-trainer-0.accel-trainer}
            - {name: SAVE_SECONDS, value: "280"}
            - {name: ACCEL_TRAINER_CACHE, value: /shared/cache}
            - {name: HF_HOME, value: /shared/huggingface}
          resources:
            # Without requests a pod is the first to be evicted, and may get almost no CPU. `accel-trainer plan` tells the
            # host memory, and /dev/shm counts towards it.
            requests:
              cpu: "32"
              memory: 256Gi
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: accel-trainer
        - name: memory
          emptyDir:
            medium: Memory
