# kvq serve MODEL --profile p.safetensors --config configs/engines/vllm-one-gpu.yaml
kv-cache-dtype: fp8
# FlashAttention-3 reads per-head scales, and takes an FP8 cache only with bfloat16.
attention-backend: FLASH_ATTN
dtype: bfloat16
max-model-len: 8192
