"""Causal attention in plain PyTorch, which rounds nothing whatever the engine's cache is."""

import torch
from torch import Tensor

from kvq_plugin.runtime.reader import Softmax

_QUERIES_AT_ONCE = 512


def attend(softmax: Softmax, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From [1, heads, tokens, head_size] to [1, tokens, heads, head_size], in fp32."""
    grouped, keys, values = q[0].float().unflatten(0, (k.shape[1], -1)), k[0].float(), v[0].float()
    positions, outputs = torch.arange(k.shape[2], device=k.device), []
    for part, own in zip(
        grouped.split(_QUERIES_AT_ONCE, dim=2), positions.split(_QUERIES_AT_ONCE), strict=True
    ):
        logits = part @ keys[:, None].mT * softmax.scale
        if softmax.cap:
            logits = softmax.cap * (logits / softmax.cap).tanh()
        back = own[:, None] - positions
        is_hidden = (back < 0) | (back >= (softmax.sliding_window or len(positions)))
        total = logits.masked_fill_(is_hidden, -torch.inf).logsumexp(-1, keepdim=True)
        if softmax.sinks is not None:
            total = total.logaddexp(softmax.sinks.float().view(len(keys), -1, 1, 1))
        outputs.append(logits.sub_(total).exp_() @ values[:, None])
    return torch.cat(outputs, dim=2).flatten(0, 1).transpose(0, 1)[None]
