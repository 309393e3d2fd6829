# Replicas of vLLM with kvq. docs/fleets.md explains it.
#   kubectl create secret generic kvq --from-literal=api-key=...
#   kubectl apply -f configs/kubernetes/vllm.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvq
spec:
  replicas: 2
  strategy:
    # A replica that refuses its profile never becomes ready, and the old ones keep serving.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: kvq}
  template:
    metadata:
      labels: {app: kvq}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
      containers:
        - name: engine
          # Build it from docker/vllm.Dockerfile, and push it where your cluster pulls from.
          image: kvq-vllm
          args: [your-org/your-model, --host=0.0.0.0, --port=8000, --max-model-len=8192]
          env:
            # The first replica fits the profile, and the others find it here.
            - {name: KVQ_PROFILE_DIR, value: /profiles}
            # The model and the compiled code go under HOME. The image has no user of this number.
            - {name: HOME, value: /home/engine}
            - {name: USER, value: engine}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: kvq, key: api-key}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: profiles, mountPath: /profiles}
            - {name: home, mountPath: /home/engine}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: profiles
          persistentVolumeClaim: {claimName: kvq-profiles}
        - {name: home, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
      # Kubernetes would otherwise set KVQ_PORT and others, after the Service's name.
      enableServiceLinks: false
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvq-profiles
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: kvq
spec:
  selector: {app: kvq}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Its name resolves to every replica, for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: kvq-replicas
spec:
  clusterIP: None
  selector: {app: kvq}
