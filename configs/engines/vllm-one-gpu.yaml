# kvq serve MODEL --profile p.safetensors --config configs/engines/vllm-one-gpu.yaml
kv-cache-dtype: fp8
# kvq's attention and per-head scales need this backend, which is the default on Hopper.
attention-backend: FLASH_ATTN
dtype: bfloat16
max-model-len: 8192
