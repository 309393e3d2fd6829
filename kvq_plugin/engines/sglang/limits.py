"""What kvq knows of SGLang's backends and settings. `kvq check` reads this without SGLang."""

from kvq_plugin.runtime.facts import BackendFacts

MOST_REQUESTS = 4096  # that SGLang chooses by itself, once it has sized the cache
MOST_KVQ4_REQUESTS = 1024  # Each gets a window, so fewer, unless the user chooses.

NEEDS_FA3 = "kvq attends only beside FlashAttention-3, which the fa3 backend runs"
NGRAM = "n-gram drafts branch, even at a breadth of 1"
TREE = "speculation drafts a tree; use a top-k of 1"
DETERMINISTIC = "inference is deterministic, and kvq's rounding depends on the batch"
TWO_BATCHES = "--enable-two-batch-overlap splits each step"
DATA_PARALLEL = "data-parallel attention pads each step"
COMPILED = "--enable-torch-compile traces the backend"
UNIFIED_MEMORY = "unified memory does not say how large the cache is"
CONTEXT_PARALLELISM = "context parallelism splits each request"
KVQ4_STAYS_ON_THE_GPU = "SGLang's KV transfer and host caches are not known to keep its layout"

_SCALING_BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "torch_native")
_BACKENDS_WITH_OWN_WRITE = ("trtllm_mha", "hpc_ops")
_FA3_LARGEST_SCALED_HEAD = 256


def backend_facts(names: tuple[str, ...], head_size: int, *, splits_context: bool) -> BackendFacts:
    return BackendFacts(
        names=names,
        scaling_backends=_SCALING_BACKENDS,
        ignores_scales_at_this_head_size="fa3" in names and head_size > _FA3_LARGEST_SCALED_HEAD,
        splits_context=splits_context,
        scales_split_context=False,
        own_writers=tuple(name for name in names if name in _BACKENDS_WITH_OWN_WRITE),
    )
