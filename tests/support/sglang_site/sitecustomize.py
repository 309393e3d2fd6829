"""Lets SGLang's server run on a plain CPU. Each of its processes imports this at start-up."""

import importlib.abc
import importlib.machinery
import sys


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


def _after_gemma4_overrides(module):
    module._BUILTIN_ATTENTION_BACKENDS += ("torch_native",)


_BEFORE = {"torchvision._meta_registrations": _before_torchvision}
_AFTER = {
    "sglang.srt.layers.rotary_embedding.base": _after_rotary_embedding,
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
