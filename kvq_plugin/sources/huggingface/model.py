"""A loaded transformers model, which runs with a hook (a `Tap`) in place of its attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.sources.huggingface import precision, weights
from kvq_plugin.sources.huggingface.tap import tapped
from kvq_plugin.sources.protocol import Ranks, Tap, unchanged


@dataclass(frozen=True)
class LoadedModel:
    network: Any
    tokenizer: Any
    identity: ModelIdentity
    dtype: torch.dtype
    longest_run = None
    ranks = Ranks()

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.network.config.to_dict())

    @property
    def context(self) -> int | None:
        return getattr(self.network.config.get_text_config(), "max_position_embeddings", None)

    def inputs(self, tokens: list[int]) -> Tensor:
        """One sequence at a time, so there is never any padding."""
        return torch.tensor([tokens], device=self.network.get_input_embeddings().weight.device)

    def run(self, tap: Tap, tokens: list[int], positions: Tensor | None = None) -> Tensor:
        """The output layer's input, [1, tokens, hidden]. Rows of `positions` make a batch."""
        inputs, extras, states = self.inputs(tokens), {}, []
        if positions is not None:
            positions = torch.atleast_2d(positions).to(inputs)
            inputs = inputs.repeat(len(positions), 1)
            # Without a mask, transformers takes a gap for the start of another sequence.
            extras = {"position_ids": positions, "attention_mask": torch.ones_like(inputs)}

        def capture_states(found: Tensor) -> Tensor:
            states.append(found)
            return found[:1, -1:]

        self._logits(tap, inputs, capture_states, **extras)
        return states[0]

    def log_probs(self, states: Tensor) -> Tensor:
        """[positions, vocabulary], for a slice of what `run` gave.

        What a model does around its output layer (scaling, capping) differs from model to model.
        So the model itself is run, on one token, with that layer's input swapped for `states`.
        """
        logits = self._logits(unchanged, self.inputs([0]), lambda _: states)
        return logits[0].float().log_softmax(-1)

    @contextmanager
    def tapped(self, tap: Tap) -> Iterator[None]:
        with tapped(self.network, tap), precision.fast_matmuls(self.network.device, self.dtype):
            yield

    def _logits(
        self, tap: Tap, inputs: Tensor, swap: Callable[[Tensor], Tensor], **extras: Any
    ) -> Tensor:
        def before_output_layer(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return swap(arguments[0]), *arguments[1:]

        # Always the whole network: quantised weights are unpacked by a hook on it.
        output_layer = self.network.get_output_embeddings()
        with self.tapped(tap), output_layer.register_forward_pre_hook(before_output_layer):
            logits: Tensor = self.network(input_ids=inputs, use_cache=False, **extras).logits
        return logits


def load_model(
    name: str, *, device: str = "auto", dtype: str = "auto", trust_remote_code: bool = False
) -> LoadedModel:
    """In fp32 where that fits, unless `dtype` says otherwise; over as many GPUs as it needs."""
    precision.check(dtype)
    if device == "auto" and not torch.cuda.is_available():
        device = "cpu"
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        weights.prepare_quantisation(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust)
        auto = auto_class(config)
        chosen = precision.choose(dtype, config, device, lambda: auto.from_config(config, **trust))
        # Torch's fused attention cannot cap logits.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        with weights.without_load_report():
            network, loading = auto.from_pretrained(
                name,
                config=config,
                dtype=chosen,
                device_map=None if device == "cpu" else device,
                attn_implementation="eager" if is_capped else None,
                use_kernels=False,  # Otherwise it may fetch some from the hub, and swap layers.
                output_loading_info=True,
                **trust,
            )
        weights.require_all_tensors(network, loading)
    except Exception as error:  # The hub, safetensors and torch each have errors of their own.
        raise InputError(f"cannot load {name}: {error}") from error
    identity = ModelIdentity.from_config(config.to_dict(), name)
    return LoadedModel(network.eval(), tokenizer, identity, chosen)


def auto_class(config: Any) -> Any:
    """A multimodal model is loaded whole, and then given text alone."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
