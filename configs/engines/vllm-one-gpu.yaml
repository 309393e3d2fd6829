# kvq serve MODEL --profile p.safetensors --config configs/engines/vllm-one-gpu.yaml
kv-cache-dtype: fp8
dtype: bfloat16
max-model-len: 8192
