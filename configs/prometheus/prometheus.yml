global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvq
    metrics_path: /v1/kvq/metrics
    # For deep models on many replicas:
    # params: {per_layer: ["false"]}
    authorization:
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["engine:8000"]
