# An HTTP server. It needs the Secret `memfit`, with an `api-key`; docs/deploy.md is the guide.
apiVersion: v1
kind: ConfigMap
metadata:
  name: memfit
data:
  # After a change to the models, run reload.sh. It has no budget or threads: those follow the pod's limits.
  serve.toml: |
    preload = true

    [models.embed]
    model = "sentence-transformers/all-MiniLM-L6-v2"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: memfit
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: memfit}
  template:
    metadata:
      labels: {app: memfit}
    spec:
      # The pause before SIGTERM, then 30 s for a request to arrive and 60 s of queue, which are the defaults.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: memfit
          image: memfit:0.1.0
          args: [serve, --config, /etc/memfit/serve.toml, --host, 0.0.0.0, --port, "8080"]
          env:
            - name: MEMFIT_API_KEY
              valueFrom:
                secretKeyRef: {name: memfit, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # The memory is the dry run's safe_limit_bytes, rounded up. Requests default to the limits.
            limits: {cpu: "2", memory: 544Mi}
          # /health needs no key. It fails until the models are loaded, and passes under any load after that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # The server replaces its own workers, so this is only for a server that has hung.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the port at once, and the Service takes a moment to stop sending to this pod.
            preStop:
              exec:
                command: [sleep, "10"]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # A whole folder: a file that is mounted with subPath is never updated.
            - {name: config, mountPath: /etc/memfit, readOnly: true}
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - name: config
          configMap: {name: memfit}
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: memfit
spec:
  selector: {app: memfit}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: memfit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: memfit}
