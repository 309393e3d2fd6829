# Scrapes each pod of configs/kubernetes/vllm.yaml, in the default namespace.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvq
    metrics_path: /v1/kvq/metrics
    params: {per_layer: ["false"]}
    authorization:
      credentials_file: /run/secrets/api_key
    dns_sd_configs:
      - {names: [kvq-replicas.default.svc.cluster.local], type: A, port: 8000}
