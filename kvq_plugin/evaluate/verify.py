"""What FP8 costs a model: stock scales and a profile's, against the unquantised model."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.fp8_attention import Fp8Attention
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import LoadedModel
from kvq_plugin.sources.protocol import Tap, require_attention, unchanged

VARIANTS = ("stock", "profile")
POSITIONS_AT_ONCE = 256
BLOCK_TOKENS = 32  # neighbouring tokens' errors are not independent
MIN_TOKENS = 2 * BLOCK_TOKENS
POSITION_BINS = 16
# Equally good scales round the same few dominant keys differently, which more text cannot average
# out. docs/calibration.md has the measurement.
ROUNDING_LUCK = 0.1


class Verification(BaseModel):
    """Each figure is given for "stock" and "profile"."""

    format_version: int = 1
    model: str
    dtype: str  # of the model's arithmetic, in all three runs
    tokens: int
    length: int
    fp8_query: bool
    kl: dict[str, float]
    top1: dict[str, float]
    perplexity: dict[str, float]  # also for "unquantised"
    clipped: dict[str, int]
    noise: float  # a smaller gap between the two KLs means nothing
    verdict: str  # better, same or worse
    positions: list[int]  # where each bin of kl_by_position starts
    kl_by_position: dict[str, list[float]]
    error_by_layer: dict[str, dict[int, float]]


@torch.inference_mode()
def verify(
    model: LoadedModel,
    profile: Profile,
    path: Path = text.VERIFICATION_TEXT,
    *,
    length: int,
    max_tokens: int,
    fp8_query: bool = True,
    by_layer: bool = False,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Verification:
    profile.model.require_same_as(model.identity)
    if model.context and length > model.context:
        raise InputError(f"--length is {length}, but the model holds {model.context} tokens")
    last_position = _last_position(model, profile, length)
    sequences = _select(text.sequences(path, model.tokenizer, length), max_tokens, path)
    taps = {
        name: Fp8Attention(scales, fp8_query=fp8_query, by_layer=by_layer)
        for name, scales in zip(VARIANTS, (None, profile), strict=True)
    }
    scores = []
    for done, sequence in enumerate(sequences, start=1):
        scores.append(_score(model, sequence, taps, last_position))
        on_progress(done / len(sequences))

    # Rows: unquantised, stock, profile.
    kl, agrees, loss = torch.cat(scores, dim=-1).double()
    mean_kl = _by_variant(kl)
    if not all(map(math.isfinite, mean_kl.values())):
        raise InputError("the model produced NaN or infinity; try --dtype float32")
    noise = _noise(kl[1], kl[2])
    gap = mean_kl["profile"] - mean_kl["stock"]
    position = torch.cat([torch.arange(len(sequence) - 1) for sequence in sequences])
    longest = max(map(len, sequences))
    width = math.ceil(longest / POSITION_BINS)
    starts = range(0, longest - 1, width)
    bins = [_by_variant(kl[:, position // width == start // width]) for start in starts]
    return Verification(
        model=model.identity.name or "",
        dtype=dtype_name(model.dtype),
        tokens=len(position),
        length=longest,
        fp8_query=fp8_query,
        kl=mean_kl,
        top1=_by_variant(agrees),
        perplexity=dict(zip(("unquantised", *VARIANTS), loss.mean(1).exp().tolist(), strict=True)),
        clipped={name: tap.clipped() for name, tap in taps.items()},
        noise=noise,
        verdict="same" if abs(gap) <= noise else "worse" if gap > 0 else "better",
        positions=list(starts),
        kl_by_position={name: [one[name] for one in bins] for name in VARIANTS},
        error_by_layer={name: tap.layer_errors() for name, tap in taps.items()},
    )


def _last_position(model: LoadedModel, profile: Profile, length: int) -> int | None:
    """Where a sequence's last token must lie for the RoPE to be that of the profile's context.

    An engine picks LongRoPE's factors by its limit, and transformers by the last position. The last
    token predicts nothing, so it can go anywhere.
    """
    config = model.config
    context = max(length, profile.recipe.max_model_len or 0) if profile.shaping else length
    profile.require_fit_for(config, context)
    return None if describe_rope(config, context) == describe_rope(config, 1) else context - 1


def _select(sequences: Iterator[list[int]], max_tokens: int, path: Path) -> list[list[int]]:
    """Whole sequences, until they hold `max_tokens`."""
    selected, tokens = [], 0
    for sequence in (sequence for sequence in sequences if len(sequence) > 1):
        selected.append(sequence)
        tokens += len(sequence)
        if tokens >= max_tokens:
            break
    if tokens - len(selected) < MIN_TOKENS:
        raise InputError(f"{path}: too little text to verify on; give over {MIN_TOKENS} tokens")
    return selected


def _score(
    model: LoadedModel, tokens: list[int], taps: dict[str, Fp8Attention], last_position: int | None
) -> Tensor:
    """[KL or agreement or loss, unquantised or stock or profile, positions]."""
    positions = torch.tensor([*range(len(tokens) - 1), last_position]) if last_position else None
    runs: list[Tap] = [unchanged, *taps.values()]
    states = [model.run(tap, tokens, positions) for tap in runs]
    require_attention(model, taps["stock"].layers)

    pieces = []
    for start in range(0, len(tokens) - 1, POSITIONS_AT_ONCE):
        targets = tokens[start + 1 : start + 1 + POSITIONS_AT_ONCE]
        exact, rows = None, []
        for variant in states:
            log_probs = model.log_probs(variant[:, start : start + len(targets)])
            exact = log_probs if exact is None else exact
            # A token that the model rules out has -inf on both sides.
            kl = (exact.exp() * (exact - log_probs)).masked_fill_(exact.isneginf(), 0).sum(-1)
            agrees = (log_probs.argmax(-1) == exact.argmax(-1)).float()
            rows.append(torch.stack([kl, agrees, -log_probs[range(len(targets)), targets]]).cpu())
        pieces.append(torch.stack(rows, dim=1))
    return torch.cat(pieces, dim=-1)


def _by_variant(rows: Tensor) -> dict[str, float]:
    return dict(zip(VARIANTS, rows[1:].mean(dim=1).tolist(), strict=True))


def _noise(stock: Tensor, profile: Tensor) -> float:
    """Two standard errors of the gap over blocks of text, plus the luck of the rounding."""
    gaps = torch.stack([block.mean() for block in (profile - stock).split(BLOCK_TOKENS)])
    return float(2 * gaps.std() / math.sqrt(len(gaps)) + ROUNDING_LUCK * stock.mean())
