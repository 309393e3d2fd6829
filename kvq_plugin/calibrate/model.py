"""Loads a transformers model, and taps the Q, K and V that reach its attention."""

import re
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import ModelIdentity


@dataclass(frozen=True)
class Attend:
    """A layer's own attention, and what its arguments say about it."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    scaling: float | None
    window: int | None
    ignores_a_common_shift: bool  # of a query's logits; a cap or a sink does not

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are [1, heads, tokens, head_size], after RoPE and before K and V are repeated."""
        return self.function(q, k, v)


# Given a layer's index, its Q, K and V and its own attention, returns the attention's output.
Tap = Callable[[int, Tensor, Tensor, Tensor, Attend], Tensor]

_IMPLEMENTATION = "kvq_tap"


@dataclass(frozen=True)
class LoadedModel:
    network: Any
    tokenizer: Any
    identity: ModelIdentity

    @property
    def context(self) -> int | None:
        return getattr(self.network.config.get_text_config(), "max_position_embeddings", None)

    def inputs(self, tokens: list[int]) -> Tensor:
        """One sequence at a time, so there is never any padding."""
        return torch.tensor([tokens], device=self.network.get_input_embeddings().weight.device)

    def require_attention(self, tapped_layers: Sized) -> None:
        if not tapped_layers:
            raise InputError(
                f"{self.identity.name} has no layer that uses transformers' attention interface"
            )

    def run(self, tap: Tap, tokens: list[int], positions: Tensor | None = None) -> None:
        """One sequence through the layers, for what `tap` sees."""
        inputs, placement = self.inputs(tokens), {}
        if positions is not None:
            # Without a mask, transformers takes a gap for the start of another sequence.
            mask = torch.ones_like(inputs)
            placement = {"position_ids": positions[None].to(inputs), "attention_mask": mask}
        with self.tapped(tap):
            self.network.base_model(inputs, use_cache=False, **placement)

    @contextmanager
    def tapped(self, tap: Tap) -> Iterator[None]:
        """Route every attention layer through `tap`, by transformers' attention interface."""
        own = self.network.config.get_text_config()._attn_implementation
        names = {module: name for name, module in self.network.named_modules()}

        def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kw: Any) -> Any:
            eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
            function: Any = eager if own == "eager" else ALL_ATTENTION_FUNCTIONS[own]
            level_matters = (kw.get("softcap"), kw.get("s_aux"), getattr(module, "sinks", None))
            attend = Attend(
                lambda *qkv: function(module, *qkv, *args, **kw)[0],
                scaling=kw.get("scaling"),
                window=kw.get("sliding_window"),
                ignores_a_common_shift=all(one is None for one in level_matters),
            )
            return tap(_layer_index(module, names[module]), q, k, v, attend), None

        ALL_ATTENTION_FUNCTIONS.register(_IMPLEMENTATION, attention)
        ALL_MASK_ATTENTION_FUNCTIONS.register(_IMPLEMENTATION, ALL_MASK_ATTENTION_FUNCTIONS[own])
        self.network.set_attn_implementation(_IMPLEMENTATION)
        try:
            yield
        finally:
            self.network.set_attn_implementation(own)


def load_model(name: str, *, device: str = "auto", trust_remote_code: bool = False) -> LoadedModel:
    """On the CPU in fp32; on GPUs in the checkpoint's dtype, spread over as many as it needs."""
    on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust)
        # Torch's fused attention cannot cap logits.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        network = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32 if on_cpu else "auto",
            device_map=None if on_cpu else device,
            attn_implementation="eager" if is_capped else None,
            **trust,
        )
    except Exception as error:  # The hub, safetensors and torch each have errors of their own.
        raise InputError(f"cannot load {name}: {error}") from error
    return LoadedModel(network.eval(), tokenizer, ModelIdentity.from_config(config.to_dict(), name))


def _layer_index(module: Any, name: str) -> int:
    # Engines go by the name too. Some modules know no index, and a shared block has several.
    index = getattr(module, "layer_idx", None)
    numbers = re.findall(r"(?:^|\.)(\d+)(?=\.|$)", name)
    if len(numbers) == 1:
        return int(numbers[0])
    if index is None:
        raise InputError(f"cannot tell which layer {name} belongs to")
    return int(index)
