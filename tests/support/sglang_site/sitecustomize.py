"""Lets SGLang's server run on a plain CPU. Each of its processes imports this at start-up."""

import gc
import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path
from types import SimpleNamespace

_TESTED_FAMILIES = (
    "deepseek_v2",
    "gemma",
    "llama",
    "mistral",
    "mllama4",
    "olmo",
    "mimo_v2",
    "qwen2",
    "qwen3",
    "transformers",
)


def _before_torchvision(_):
    # torchvision's compiled ops need a CUDA build of torch. Only their names are used here.
    import torch

    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def _after_rotary_embedding(module):
    module._is_cpu = True
    native = module.RotaryEmbedding.forward_native

    # Llama 4 relies on the GPU kernel's working in place.
    def in_place(rope, positions, query, key, *args, **kwargs):
        turned = native(rope, positions, query, key, *args, **kwargs)
        return query.copy_(turned[0]), key.copy_(turned[1])

    module.RotaryEmbedding.forward_native = in_place


def _after_rope_factory(module):
    module.get_rope_cpu = lambda *args: module.get_rope(*args[:-1])  # Its own knows only YaRN.


def _after_gemma4_overrides(module):
    module._BUILTIN_ATTENTION_BACKENDS += ("torch_native",)


def _as_on_hopper(module):
    module.get_device_capability = lambda *_: (9, 0)


def _before_flash_attention(_):
    sys.modules["sgl_kernel"] = SimpleNamespace(merge_state_v2=None)  # Only trees of drafts use it.


def _after_flash_attention(module):
    del sys.modules["sgl_kernel"]
    _as_on_hopper(module)


def _after_flash_attention_3(module):
    """FlashAttention-3 is computed in PyTorch, for the fa3 backend and for kvq."""
    sys.path.append(str(Path(__file__).parents[2]))
    from support.serving import plain_paged_attention, plain_varlen_attention

    module.flash_attn_varlen_func = plain_varlen_attention
    module.flash_attn_with_kvcache = plain_paged_attention


def _after_page_table(module):
    def build(slots, requests, lengths, table, page_size, sliding_table=None, to_sliding=None):
        firsts = slots[requests, ::page_size][:, : table.shape[1]]
        table.copy_(firsts // page_size)
        if sliding_table is not None:
            sliding_table.copy_(to_sliding[firsts] // page_size)

    module.build_trtllm_mha_page_table = build


def _after_linear_layers(module):
    """The same sums as torch's own, which take seven times as long without 16-bit instructions."""
    functional = module.F

    def linear(x, weight, bias=None):
        bias = None if bias is None else bias.float()
        return functional.linear(x.float(), weight.float(), bias).to(x.dtype)

    module.F = SimpleNamespace(**vars(functional) | {"linear": linear})


def _before_model_registry(module):
    """SGLang imports its hundreds of models in every worker."""
    names = (path.stem for path in Path(module.__file__).parent.glob("*.py"))
    unused = (name for name in names if not name.startswith(_TESTED_FAMILIES))
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(unused)


def _after_engine(module):
    """Workers are forked, which saves each its imports. KVQ_TEST_SPAWN keeps SGLang's own way."""
    choose = module.mp.set_start_method

    def choose_fork(_, force):
        gc.freeze()  # SGLang collects several times, and would walk all that was imported.
        choose("fork", force)

    if "KVQ_TEST_SPAWN" not in os.environ:
        module.mp.set_start_method = choose_fork


_FLASH_ATTENTION = "sglang.srt.layers.attention.flashattention_backend"
_BEFORE = {
    "sglang.srt.models.registry": _before_model_registry,
    "torchvision._meta_registrations": _before_torchvision,
    _FLASH_ATTENTION: _before_flash_attention,
}
_AFTER = {
    _FLASH_ATTENTION: _after_flash_attention,
    "sglang.kernels.ops.attention.flash_attention_v3": _after_flash_attention_3,
    "sglang.kernels.ops.attention.trtllm_mha_page_table": _after_page_table,
    "kvq_plugin.engines.sglang.kernels": _as_on_hopper,
    "sglang.srt.entrypoints.engine": _after_engine,
    "sglang.srt.layers.attention.attention_registry": _as_on_hopper,
    "sglang.srt.layers.quantization.unquant": _after_linear_layers,
    "sglang.srt.layers.rotary_embedding.base": _after_rotary_embedding,
    "sglang.srt.layers.rotary_embedding.factory": _after_rope_factory,
    "sglang.srt.arg_groups.model_overrides.gemma4": _after_gemma4_overrides,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _BEFORE and name not in _AFTER:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_adjust(module):
            _BEFORE.get(name, id)(module)
            execute(module)
            _AFTER.get(name, id)(module)

        spec.loader.exec_module = execute_and_adjust
        return spec


sys.meta_path.insert(0, _Finder())
# A start is mostly imports, which leave the collector millions of objects to walk and none to free.
gc.set_threshold(200_000)
