# kvq serve --engine sglang MODEL --profile p.safetensors --config configs/engines/sglang-one-gpu.yaml
kv-cache-dtype: fp8_e4m3
context-length: 8192
