"""What FP8 costs a model: as the engines ship it, with kvq's attention and with a profile."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.evaluate.recall import RecallText, recall_text
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import LoadedModel
from kvq_plugin.sources.protocol import Tap, require_attention, unchanged

UNQUANTISED, FP8 = "unquantised", "fp8"
RECALL_TOKENS = 2048  # at most
POSITIONS_AT_ONCE = 256
BLOCK_TOKENS = 32  # neighbouring tokens' errors are not independent
MIN_TOKENS = 2 * BLOCK_TOKENS
POSITION_BINS = 16
# Equally good scales round the same few dominant keys differently, which more text cannot average
# out. docs/calibration.md has the measurement.
ROUNDING_LUCK = 0.1
# About three times what bfloat16 arithmetic costs a model by itself.
ENOUGH_KL = 0.002


class Recall(BaseModel):
    """On the digits of codes that were listed earlier."""

    tokens: int  # in the whole text
    kl: dict[str, float]
    correct: dict[str, float]  # the share of digits that were the top token; also for "unquantised"


class Verification(BaseModel):
    """Figures are by variant: "stock", "kvq" (its attention with no profile) and "profile"."""

    format_version: int = 1
    model: str
    dtype: str  # of the model's arithmetic, in every run
    tokens: int
    length: int
    fp8_query: bool  # under the stock attention
    attention: str
    cache: str = FP8  # the profile's
    recent_tokens: int
    kl: dict[str, float]
    top1: dict[str, float]
    perplexity: dict[str, float]  # also for "unquantised"
    clipped: dict[str, int]
    noise: float  # a smaller gap between the last two variants' KLs means nothing
    verdict: str  # the last variant against the one before: better, same or worse
    max_kl: float  # the most that counts as enough
    flag_is_enough: bool | None  # None where the flag alone was not measured
    positions: list[int]  # where each bin of kl_by_position starts
    kl_by_position: dict[str, list[float]]
    error_by_layer: dict[str, dict[int, float]]
    recall: Recall | None


@torch.inference_mode()
def verify(
    model: LoadedModel,
    profile: Profile | None,
    path: Path = text.VERIFICATION_TEXT,
    *,
    length: int,
    max_tokens: int,
    attention: str = "kvq",
    recent_tokens: int = DEFAULT_TOKENS,
    fp8_query: bool = True,
    by_layer: bool = False,
    tests_recall: bool = True,
    max_kl: float | None = None,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Verification:
    """Scores every token as if it had been decoded. Stock attention needs a profile."""
    if profile:
        profile.model.require_same_as(model.identity)
    if model.context and length > model.context:
        raise InputError(f"--length is {length}, but the model holds {model.context} tokens")
    last_position = _last_position(model, profile, length)
    cache = (profile and profile.recipe.cache) or FP8
    sequences = _select(text.sequences(path, model.tokenizer, length), max_tokens, path)
    variants: dict[str, tuple[Profile | None, Reading]] = {
        "stock": (None, reading := Reading(fp8_query))
    }
    if attention == "kvq":
        reading = Reading(False, recent_tokens)
        if cache == FP8:  # No other format serves without a profile.
            variants["kvq"] = (None, reading)
    if profile:
        variants["profile"] = (profile, reading)
    taps = {name: Fp8Attention(*variant, by_layer=by_layer) for name, variant in variants.items()}
    scores = []
    for done, sequence in enumerate(sequences, start=1):
        scores.append(score(model, sequence, taps, last_position))
        require_attention(model, taps["stock"].layers)
        on_progress(done / (len(sequences) + tests_recall))

    kl, agrees, loss, _ = torch.cat(scores, dim=-1).double()
    mean_kl = _means(variants, kl[1:])
    if not all(map(math.isfinite, mean_kl.values())):
        raise InputError("the model produced NaN or infinity; try --dtype float32")
    noise, gap = _noise(kl[-2], kl[-1]), float((kl[-1] - kl[-2]).mean())
    position = torch.cat([torch.arange(len(sequence) - 1) for sequence in sequences])
    longest = max(map(len, sequences))
    width = math.ceil(longest / POSITION_BINS)
    starts = range(0, longest - 1, width)
    bins = [_means(variants, kl[1:, position // width == start // width]) for start in starts]
    codes = (
        recall_text(model.tokenizer, _room_for_recall(model, profile, length))
        if tests_recall
        else None
    )
    recall = _recall(model, codes, variants, last_position) if codes else None
    limit = ENOUGH_KL if max_kl is None else max_kl
    on_progress(1)
    return Verification(
        model=model.identity.name or "",
        dtype=dtype_name(model.dtype),
        tokens=len(position),
        length=longest,
        fp8_query=fp8_query,
        attention=attention,
        cache=cache,
        recent_tokens=reading.recent_tokens,
        kl=mean_kl,
        top1=_means(variants, agrees[1:]),
        perplexity=dict(zip((UNQUANTISED, *variants), loss.mean(1).exp().tolist(), strict=True)),
        clipped={name: tap.clipped() for name, tap in taps.items()},
        noise=noise,
        verdict="same" if abs(gap) <= noise else "worse" if gap > 0 else "better",
        max_kl=limit,
        flag_is_enough=mean_kl["kvq"] <= limit if "kvq" in mean_kl else None,
        positions=list(starts),
        kl_by_position={name: [one[name] for one in bins] for name in variants},
        error_by_layer={name: tap.layer_errors() for name, tap in taps.items()},
        recall=recall,
    )


def _context(profile: Profile | None, length: int) -> int:
    """The longest sequence of the engine that is simulated."""
    return max(length, profile.recipe.max_model_len or 0) if profile and profile.shaping else length


def _last_position(model: LoadedModel, profile: Profile | None, length: int) -> int | None:
    """Where a sequence's last token must lie for the RoPE to be that of the profile's context.

    An engine picks LongRoPE's factors by its limit, and transformers by the last position. The last
    token predicts nothing, so it can go anywhere.
    """
    config, context = model.config, _context(profile, length)
    if profile:
        profile.require_fit_for(config, context)
    return None if describe_rope(config, context) == describe_rope(config, 1) else context - 1


def _room_for_recall(model: LoadedModel, profile: Profile | None, length: int) -> int:
    """It may be longer than the other sequences, as far as the profile and the RoPE stay valid."""
    context, room = _context(profile, length), min(model.context or RECALL_TOKENS, RECALL_TOKENS)
    has_same_rope = describe_rope(model.config, room) == describe_rope(model.config, context)
    return room if has_same_rope and not (profile and profile.shaping) else min(room, context)


def _recall(
    model: LoadedModel,
    codes: RecallText,
    variants: dict[str, tuple[Profile | None, Reading]],
    last_position: int | None,
) -> Recall:
    taps = {name: Fp8Attention(*variant) for name, variant in variants.items()}
    scores = score(model, codes.tokens, taps, last_position)
    kl, _, _, is_correct = scores[..., [place - 1 for place in codes.copied]].double()
    return Recall(
        tokens=len(codes.tokens),
        kl=_means(variants, kl[1:]),
        correct=_means((UNQUANTISED, *variants), is_correct),
    )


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


def score(
    model: LoadedModel, tokens: list[int], taps: Mapping[str, Tap], last_position: int | None
) -> Tensor:
    """[KL or agreement or loss or correctness, unquantised and then each tap, positions]."""
    positions = torch.tensor([*range(len(tokens) - 1), last_position]) if last_position else None
    runs: list[Tap] = [unchanged, *taps.values()]
    states = [model.run(tap, tokens, positions) for tap in runs]

    pieces = []
    for start in range(0, len(tokens) - 1, POSITIONS_AT_ONCE):
        targets = tokens[start + 1 : start + 1 + POSITIONS_AT_ONCE]
        exact, rows = None, []
        for variant in states:
            log_probs = model.log_probs(variant[:, start : start + len(targets)])
            exact = log_probs if exact is None else exact
            # A token that the model rules out has -inf on both sides.
            kl = (exact.exp() * (exact - log_probs)).masked_fill_(exact.isneginf(), 0).sum(-1)
            top, loss = log_probs.argmax(-1), -log_probs[range(len(targets)), targets]
            rows.append(
                torch.stack(
                    [kl, top == exact.argmax(-1), loss, top == top.new_tensor(targets)]
                ).cpu()
            )
        pieces.append(torch.stack(rows, dim=1))
    return torch.cat(pieces, dim=-1)


def _means(names: Iterable[str], rows: Tensor) -> dict[str, float]:
    return dict(zip(names, rows.mean(dim=1).tolist(), strict=True))


def _noise(baseline: Tensor, judged: Tensor) -> float:
    """Two standard errors of the gap over blocks of text, plus the luck of the rounding."""
    gaps = torch.stack([block.mean() for block in (judged - baseline).split(BLOCK_TOKENS)])
    return float(2 * gaps.std() / math.sqrt(len(gaps)) + ROUNDING_LUCK * baseline.mean())
