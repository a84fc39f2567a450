# A batch job in four shards, on a volume. It needs the ReadWriteMany claim `memfit-data`.
# docs/deploy.md is the guide.
apiVersion: batch/v1
kind: Job
metadata:
  name: memfit-embed
spec:
  completionMode: Indexed
  # The number of shards. It must be the same in --shard, or some rows would be left out.
  completions: 4
  parallelism: 4
  # Any failure that no rule names, such as status 1 or a kill, is tried again, and the shard resumes.
  backoffLimitPerIndex: 6
  podFailurePolicy:
    rules:
      # An eviction or a preemption uses up no try.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # The job does not fit, and every shard has the same limit.
      - action: FailJob
        onExitCodes: {containerName: memfit, operator: In, values: [3]}
      # Bad usage or input. A bad row is in one shard, so the others go on.
      - action: FailIndex
        onExitCodes: {containerName: memfit, operator: In, values: [2]}
  template:
    metadata:
      labels: {app: memfit-embed}
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
        # Otherwise each new pod touches every file, and a model on the volume then counts as changed.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: memfit
          image: memfit:0.1.0
          args:
            - predict
            - sentence-transformers/all-MiniLM-L6-v2
            - /data/texts/*.jsonl
            - --shard=$(JOB_COMPLETION_INDEX)/4
            - --output=/data/vectors/shard-$(JOB_COMPLETION_INDEX)-of-4/
            - --receipt=/data/receipts/shard-$(JOB_COMPLETION_INDEX)-of-4.json
          resources:
            # The memory is the dry run's safe_limit_bytes, rounded up. Requests default to the limits.
            limits: {cpu: "2", memory: 272Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: memfit-data}
        - name: scratch
          emptyDir: {}
