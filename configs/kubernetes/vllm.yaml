# Replicas of vLLM with kvq. docs/fleet.md explains it.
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
      containers:
        - name: engine
          # Build it from docker/vllm.Dockerfile, and push it where your cluster pulls from.
          image: kvq-vllm
          args: [your-org/your-model, --host=0.0.0.0, --port=8000, --max-model-len=8192]
          env:
            # Name a commit or a tag, so that a restart cannot change the profile.
            - {name: KVQ_PROFILE, value: hf://your-org/your-model@v1}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: kvq, key: api-key}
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
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
      # Kubernetes would otherwise set KVQ_PORT and others, after the Service's name.
      enableServiceLinks: false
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
