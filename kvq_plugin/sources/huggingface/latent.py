"""Shows an MLA layer's attention as the engines compute it: absorbed Q, over the cached rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.profile.identity import uses_mla
from kvq_plugin.sources.protocol import Attend


class Latents:
    """transformers expands the latent into every head's K and V before it calls attention."""

    def __init__(self, network: Any) -> None:
        self._modules = {one for one in network.modules() if hasattr(one, "kv_b_proj")}
        self._latent: dict[Any, Tensor] = {}
        is_sparse = any(getattr(one, "indexer", None) for one in self._modules)
        if is_sparse or (uses_mla(vars(network.config.get_text_config())) and not self._modules):
            raise InputError(
                "this model's MLA is sparse, or of a kind that kvq does not know; "
                "serve it without a profile"
            )

    def has(self, module: Any) -> bool:
        return module in self._modules

    @contextmanager
    def captured(self) -> Iterator[None]:
        def keep(module: Any, _: Any, inputs: tuple[Tensor, ...]) -> None:
            self._latent[module] = inputs[0]

        with ExitStack() as stack:
            for one in self._modules:
                stack.enter_context(one.kv_b_proj.register_forward_pre_hook(partial(keep, one)))
            yield

    def attend(
        self, module: Any, tap: Callable[..., Tensor], q: Tensor, k: Tensor, attend: Attend
    ) -> Tensor:
        latent = self._latent.pop(module)
        latent = latent.reshape(len(k), 1, k.shape[2], latent.shape[-1])
        # By its result, because the weight may be quantised.
        weights = module.kv_b_proj.forward(torch.eye(latent.shape[-1]).to(latent)[None])[0]
        to_key, to_value = weights.unflatten(1, (q.shape[1], -1)).tensor_split(
            [module.qk_nope_head_dim], dim=-1
        )
        (q_plain, q_rotary), (_, k_rotary) = (
            x.tensor_split([module.qk_nope_head_dim], dim=-1) for x in (q, k[:, :1])
        )
        if getattr(module.config, "rope_interleave", False):  # Back to the checkpoint's order.
            q_rotary, k_rotary = (
                x.unflatten(-1, (2, -1)).mT.flatten(-2) for x in (q_rotary, k_rotary)
            )
        query = torch.cat([torch.einsum("bhtc,lhc->bhtl", q_plain, to_key), q_rotary], dim=-1)
        rows = torch.cat([latent, k_rotary], dim=-1)
        output = tap(query, rows, latent, _over_one_head(attend, q.shape[1]))
        return torch.einsum("bthl,lhc->bthc", output, to_value)


def _over_one_head(attend: Attend, heads: int) -> Attend:
    """The layer's own function expects K and V for each of its heads."""

    def widened(function: Any, q: Tensor, *rest: Any) -> Tensor:
        sides = (x.expand(-1, heads, -1, -1) if isinstance(x, Tensor) else x for x in rest)
        output: Tensor = function(q, *sides)
        return output

    return replace(
        attend,
        function=partial(widened, attend.function),
        with_recent=partial(widened, attend.with_recent),
        is_latent=True,
    )
