# MODEL=... PROFILE=/path/p.safetensors API_KEY=... docker compose -f docker/compose.yaml up
services:
  engine:
    build:
      context: ..
      dockerfile: docker/vllm.Dockerfile
    command: ["${MODEL:?name the model}", "--host", "0.0.0.0", "--port", "8000"]
    environment:
      KVQ_PROFILE: /profile.safetensors
      VLLM_API_KEY: ${API_KEY:?choose an API key}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - ${PROFILE:?give the absolute path of a profile}:/profile.safetensors:ro
      - models:/root/.cache/huggingface
    ports:
      - 127.0.0.1:8000:8000
    ipc: host
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../configs/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    secrets: [api_key]
    ports:
      - 127.0.0.1:9090:9090

secrets:
  api_key:
    environment: API_KEY

volumes:
  models:
  metrics:
