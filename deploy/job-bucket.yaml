# A batch job in four shards, from a bucket to a bucket. It needs the Secret `memfit-bucket`.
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
      # On SIGTERM the job saves its rows to the bucket, and retries a failed request for about a minute.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: memfit
          image: memfit:0.1.0
          args:
            - predict
            - sentence-transformers/all-MiniLM-L6-v2
            - s3://my-bucket/texts/*.jsonl
            - --shard=$(JOB_COMPLETION_INDEX)/4
            - --output=s3://my-bucket/vectors/shard-$(JOB_COMPLETION_INDEX)-of-4/
            - --receipt=s3://my-bucket/receipts/shard-$(JOB_COMPLETION_INDEX)-of-4.json
          envFrom:
            - secretRef: {name: memfit-bucket}
          resources:
            # The memory is the dry run's safe_limit_bytes, rounded up. Requests default to the limits.
            limits: {cpu: "2", memory: 336Mi}
            # For the input's blocks, and the part of the output that is being made.
            requests: {ephemeral-storage: 3Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - name: scratch
          emptyDir: {}
