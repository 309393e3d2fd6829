"""Makes sure that the network which transformers builds is the model in the checkpoint.

transformers only warns when it skips a quantisation or a tensor, and then runs a different model.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from kvq_plugin.errors import InputError
from kvq_plugin.profile.checkpoint_scales import names_a_scale

_REMEDY = "use the unquantised model that it was made from, whose profile serves both"
# KV cache scales and zero points, and constant buffers that older checkpoints saved.
_NOT_WEIGHTS = re.compile(
    r"\.(?:[qkv]|kv|prob)_(?:scale|zero_point)$|\.[kv]_cache\."
    r"|\.(?:attn|attention)\.(?:masked_)?bias$|\.inv_freq$"
)


def prepare_quantisation(config: Any) -> None:
    """Refuse what transformers would ignore, and keep it from quantising the cache itself."""
    for part in (config, config.get_text_config()):
        scheme = getattr(part, "quantization_config", None)
        if not scheme:
            continue
        method = scheme.get("quant_method")
        if method == "compressed-tensors":
            scheme["kv_cache_scheme"] = None
            if not any(map(scheme.get, ("config_groups", "sparsity_config", "transform_config"))):
                del part.quantization_config
        elif method not in (*AUTO_QUANTIZER_MAPPING, "bitsandbytes"):
            raise InputError(f"transformers cannot read weights quantised by {method}; {_REMEDY}")


def require_all_tensors(network: Any, loading: Mapping[str, Any]) -> None:
    """`loading` is what `from_pretrained` reports."""
    missing, unexpected = (
        sorted(
            name for name in loading[kind] if not (names_a_scale(name) or _NOT_WEIGHTS.search(name))
        )
        for kind in ("missing_keys", "unexpected_keys")
    )
    if missing:
        raise InputError(f"the checkpoint lacks {_listed(missing)}; fetch it again")
    modules = dict(network.named_modules())
    if ignored := [name for name in unexpected if _is_in_use(name, modules, network)]:
        raise InputError(
            f"transformers would ignore {_listed(ignored)}, and so run another model; "
            f"if it is quantised, as by ModelOpt, {_REMEDY}"
        )


@contextmanager
def without_load_report() -> Iterator[None]:
    """Hides transformers' table of missing tensors, which `require_all_tensors` checks instead."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "MISMATCH" in record.getMessage()

    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _is_in_use(name: str, modules: Mapping[str, Any], network: Any) -> bool:
    """Whether the tensor lies inside a module that runs, unlike a draft head's or a tower's."""
    if name.partition(".")[0] not in modules:
        name = f"{network.base_model_prefix}.{name}"
    while name not in modules:
        name = name.rpartition(".")[0]
    return not isinstance(modules[name], transformers.PreTrainedModel | torch.nn.ModuleList)


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
