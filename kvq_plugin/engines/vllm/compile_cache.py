"""Keeps the graphs that vLLM compiles under kvq apart from stock's, in its compile cache."""

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from kvq_plugin.errors import InputError


def mark(vllm_config: Any, models: Iterable[Module], marks: dict[str, str]) -> None:
    """Where kvq shapes or attends, the graph has no cast of Q. An empty mark is removed."""
    # A multimodal model gives its language model a copy of the configuration.
    own = (getattr(module, "vllm_config", None) for model in models for module in model.modules())
    for config in (vllm_config, *filter(None, own)):
        if not isinstance(extra := config.additional_config, dict):
            if any(marks.values()):
                raise InputError("kvq needs vLLM's additional_config to be a dict")
            continue
        for name, value in marks.items():
            extra.pop(name, None)
            extra.update({name: value} if value else {})
