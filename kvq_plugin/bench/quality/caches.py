"""The caches that the suite compares, in the order of its table."""

from enum import Enum
from typing import NamedTuple


class Cache(str, Enum):
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    FP8_CALIBRATED = "fp8-calibrated"
    NVFP4 = "nvfp4"
    INT4 = "int4_per_token_head"
    KVQ_FP8 = "kvq-fp8"
    KVQ4 = "kvq4"


class Setup(NamedTuple):
    title: str
    cache_dtype: str  # vLLM's --kv-cache-dtype
    model_dtype: str = "bfloat16"
    uses_kvq: bool = False


SETUPS = {
    # With three more bits than bf16, it shows how much of a KL is the model's own rounding.
    Cache.FP16: Setup("fp16 model and cache", "auto", model_dtype="float16"),
    Cache.BF16: Setup("bf16", "auto"),
    Cache.FP8: Setup("Stock FP8", "fp8"),
    Cache.FP8_CALIBRATED: Setup("Stock FP8, calibrated", "fp8"),
    Cache.NVFP4: Setup("Stock nvfp4", "nvfp4"),
    Cache.INT4: Setup("Stock int4_per_token_head", "int4_per_token_head"),
    Cache.KVQ_FP8: Setup("kvq FP8", "fp8", uses_kvq=True),
    Cache.KVQ4: Setup("kvq4", "kvq4", uses_kvq=True),
}
