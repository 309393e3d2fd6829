"""What FP8 costs a model: as the engines ship it, with kvq's attention and with a profile."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.evaluate.recall import RecallText, filled_recall_text
from kvq_plugin.evaluate.served import plan_serving
from kvq_plugin.evaluate.verification import FP8, UNQUANTISED, Comparison, Recall, Verification
from kvq_plugin.formats.fp8 import dtype_name
from kvq_plugin.formats.registry import FITTED
from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.profile import Profile
from kvq_plugin.profile.rope import describe_rope
from kvq_plugin.runtime.facts import AttentionMode
from kvq_plugin.sources import text
from kvq_plugin.sources.huggingface.model import LoadedModel
from kvq_plugin.sources.protocol import Tap, unchanged

POSITIONS_AT_ONCE = 256
BLOCK_TOKENS = 32  # neighbouring tokens' errors are not independent
MIN_TOKENS = 2 * BLOCK_TOKENS
POSITION_BINS = 16
# Equally good scales round the same few dominant keys differently, which more text cannot average
# out. docs/reference/figures.md has the measurement.
ROUNDING_LUCK = 0.1
# About three times what bfloat16 arithmetic costs a model by itself.
ENOUGH_KL = 0.002
# Of the tokens. With fewer past the window, the mean KL is mostly of tokens that read no cache.
LEAST_SHARE_PAST_WINDOW = 1 / 3

_Variants = dict[str, tuple[Profile | None, dict[int, Reading]]]


@torch.inference_mode()
def verify(
    model: LoadedModel,
    profile: Profile | None,
    path: Path = text.VERIFICATION_TEXT,
    *,
    length: int,
    max_tokens: int,
    attention: str = "kvq",
    mode: AttentionMode = "auto",
    draft_tokens: int = 0,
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
    sequences = select_sequences(model, path, length, max_tokens)
    last_position = _last_position(model, profile, length)
    cache = (profile and profile.recipe.cache) or FP8
    serving = plan_serving(model, mode if attention == "kvq" else "stock", FITTED[cache])
    stock = Reading(fp8_query)
    # A step's draft tokens take the places of the window's oldest.
    ours = Reading(False, max(recent_tokens - draft_tokens, min(recent_tokens, 1)))
    readings = serving.readings(kvq=ours, stock=stock)
    window = max(reading.recent_tokens for reading in readings.values())
    variants: _Variants = {"stock": (None, dict.fromkeys(readings, stock))}
    if attention == "kvq" and not FITTED[cache].needs_profile:
        variants["kvq"] = (None, readings)
    if profile:
        variants["profile"] = (profile, readings)
    taps = {name: Fp8Attention(*one, by_layer=by_layer) for name, one in variants.items()}
    scores = []
    for done, sequence in enumerate(sequences, start=1):
        scores.append(score(model, sequence, taps, last_position))
        on_progress(done / (len(sequences) + tests_recall))

    kl, agrees, loss, _ = torch.cat(scores, dim=-1).double()
    mean_kl = _means(variants, kl[1:])
    if not all(map(math.isfinite, mean_kl.values())):
        raise InputError("the model produced NaN or infinity; try --dtype float32")
    *baselines, _ = variants
    against = {name: _compare(row, kl[-1]) for name, row in zip(baselines, kl[1:-1], strict=True)}
    nearest = against[baselines[-1]]
    position = torch.cat([torch.arange(len(sequence) - 1) for sequence in sequences])
    longest = max(map(len, sequences))
    width = math.ceil(longest / POSITION_BINS)
    starts = range(0, longest - 1, width)
    bins = [_means(variants, kl[1:, position // width == start // width]) for start in starts]
    reads_cache = float((position >= window).double().mean()) >= LEAST_SHARE_PAST_WINDOW
    codes = filled_recall_text(model.tokenizer, length) if tests_recall else None
    recall = _recall(model, codes, variants, last_position) if codes else None
    limit = ENOUGH_KL if max_kl is None else max_kl
    is_enough = mean_kl["kvq"] <= limit if "kvq" in mean_kl else None
    on_progress(1)
    return Verification(
        model=model.identity.name or "",
        dtype=dtype_name(model.dtype),
        tokens=len(position),
        length=longest,
        fp8_query=fp8_query,
        attention=attention,
        cache=cache,
        profile_sha256=digest(profile) if profile else None,
        recent_tokens=window,
        draft_tokens=draft_tokens,
        layers=len(serving.layers),
        engine_attention=serving.fallback_reasons,
        refusal=serving.refusal,
        is_inside_window=not reads_cache,
        kl=mean_kl,
        top1=_means(variants, agrees[1:]),
        perplexity=dict(zip((UNQUANTISED, *variants), loss.mean(1).exp().tolist(), strict=True)),
        clipped={name: tap.clipped() for name, tap in taps.items()},
        against=against,
        noise=nearest.noise,
        verdict="worse" if against["stock"].verdict == "worse" else nearest.verdict,
        max_kl=limit,
        flag_is_enough=None if is_enough and not reads_cache else is_enough,
        positions=list(starts),
        kl_by_position={name: [one[name] for one in bins] for name in variants},
        error_by_layer={name: tap.layer_errors() for name, tap in taps.items()},
        recall=recall,
    )


def _last_position(model: LoadedModel, profile: Profile | None, length: int) -> int | None:
    """Where a sequence's last token must lie for the RoPE to be that of the profile's context.

    An engine picks LongRoPE's factors by its limit, and transformers by the last position. The last
    token predicts nothing, so it can go anywhere.
    """
    fitted_for = profile.recipe.max_model_len if profile and profile.shaping else None
    config, context = model.config, max(length, fitted_for or 0)
    if profile:
        profile.require_fit_for(config, context)
    return None if describe_rope(config, context) == describe_rope(config, 1) else context - 1


def _recall(
    model: LoadedModel, codes: RecallText, variants: _Variants, last_position: int | None
) -> Recall:
    taps = {name: Fp8Attention(*variant) for name, variant in variants.items()}
    first = codes.repeat_start
    kl, _, _, is_correct = score(model, codes.tokens, taps, last_position, first).double()

    def digits_in(places: Container[int]) -> list[int]:
        return [place - 1 - first for place in codes.copied if place in places]

    digits, names = digits_in(range(len(codes.tokens))), (UNQUANTISED, *variants)
    is_recalled = [is_correct[:, digits_in(places)].prod(dim=1) for places, _ in codes.asked]
    return Recall(
        tokens=len(codes.tokens),
        codes=len(codes.asked),
        kl=_means(variants, kl[1:, digits]),
        correct=_means(names, is_correct[:, digits]),
        recalled=_means(names, torch.stack(is_recalled, dim=1)),
    )


def select_sequences(
    model: LoadedModel, path: Path, length: int, max_tokens: int
) -> list[list[int]]:
    """Whole sequences, until they hold `max_tokens`."""
    if model.context and length > model.context:
        raise InputError(f"--length is {length}, but the model holds {model.context} tokens")
    sequences = text.sequences(path, model.tokenizer, length)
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
    model: LoadedModel,
    tokens: list[int],
    taps: Mapping[str, Tap],
    last_position: int | None,
    first: int = 0,
) -> Tensor:
    """[KL, agreement, loss or correctness; unquantised, then each tap; positions from `first`]."""
    positions = torch.tensor([*range(len(tokens) - 1), last_position]) if last_position else None
    runs: list[Tap] = [unchanged, *taps.values()]
    states = [model.run(tap, tokens, positions) for tap in runs]

    pieces = []
    for start in range(first, len(tokens) - 1, POSITIONS_AT_ONCE):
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


def _compare(baseline: Tensor, judged: Tensor) -> Comparison:
    """The noise is two standard errors of the gap over blocks of text, plus the rounding's luck."""
    gaps = torch.stack([block.mean() for block in (judged - baseline).split(BLOCK_TOKENS)])
    noise = float(2 * gaps.std() / math.sqrt(len(gaps)) + ROUNDING_LUCK * baseline.mean().abs())
    gap = float((judged - baseline).mean())
    verdict = "same" if abs(gap) <= noise else "worse" if gap > 0 else "better"
    return Comparison(verdict=verdict, noise=noise)
