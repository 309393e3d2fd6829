# One profile serves any split: each rank takes its own layers and heads from it.
kv-cache-dtype: fp8
dtype: bfloat16
tensor-parallel-size: 2
pipeline-parallel-size: 2
max-model-len: 32768
