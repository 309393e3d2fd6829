"""A verification in words: what it found, and what that holds for."""

from collections import Counter
from collections.abc import Iterator

from kvq_plugin.evaluate.verification import FP8, Verification

_NAMES = {
    "stock": "stock FP8",
    "kvq": "the flag alone",
    "profile": "the profile",
    "kvq4": "the kvq4 cache",
}
_RELATIONS = {"better": "better than", "same": "within the noise of", "worse": "worse than"}


def headline(result: Verification) -> str:
    has_profile = "profile" in result.kl
    has_failed = result.verdict == "worse" if has_profile else result.flag_is_enough is False
    if result.is_inside_window and not has_failed:
        return "No verdict: the sequences are too short to test the cache."
    finding = _comparison(result) if has_profile else _sufficiency(result)
    whose = (
        "where kvq's attention serves" if _kvq_attends(result) else "with the engine's attention"
    )
    return f"{_sentence(finding)} That holds for up to {result.length:,} tokens, {whose}."


def findings(result: Verification) -> Iterator[str]:
    """What the headline leaves out."""
    yield from caveats(result)
    has_profile, recall = "profile" in result.kl, result.recall
    if has_profile and result.flag_is_enough is not None:
        yield f"Under the same conditions, {_sufficiency(result)}."
    if not has_profile and _kvq_attends(result) and not result.is_inside_window:
        yield _sentence(_comparison(result))
    if not has_profile and result.flag_is_enough is False:
        yield "This model needs precise: serve it with --profile auto."
    if result.flag_is_enough and recall and recall.kl["kvq"] > result.max_kl:
        yield (
            f"The flag alone has a recall KL above {result.max_kl:g}, "
            "so use precise if answers copy from far back."
        )


def caveats(result: Verification) -> Iterator[str]:
    """Where a server or the text is not what was asked for."""
    if result.refusal:
        yield f"An engine would not start: {result.refusal}."
    if result.attention == "kvq":
        for reason, count in Counter(result.engine_attention.values()).items():
            yield (
                f"{count} of {result.layers} layers keep the engine's attention, "
                f"and were measured with it: {reason}."
            )
    if result.is_inside_window:
        yield (
            f"Most tokens lie inside the recent window of {result.recent_tokens}, and read no "
            "cache. Give a larger --length, or a --text with longer sequences."
        )


def conditions(result: Verification) -> Iterator[str]:
    yield (
        f"{result.tokens:,} tokens in sequences of up to {result.length:,}. "
        "Error grows with the context, so give the --length that you serve."
    )
    if _kvq_attends(result):
        how = "unrounded" if result.cache == FP8 else "in 8 bits"
        yield (
            f"kvq's attention, with each token's last {result.recent_tokens} {how} and "
            f"{result.draft_tokens or 'no'} draft tokens. "
            "`kvq check` says whether it serves with your card, engine and flags."
        )
    if _kvq_attends(result) and result.cache == FP8:
        side = "above" if result.kl["stock"] > result.max_kl else "within"
        yield (
            f"Where the engine's attention serves, the flag alone is stock FP8, whose KL is {side} "
            f"{result.max_kl:g}. --attention stock measures a profile there."
        )
    if result.profile_sha256:
        yield f"The profile with the digest {result.profile_sha256}."
    if recall := result.recall:
        yield f"Recall of {recall.codes} codes, from a list that fills {recall.tokens:,} tokens."
    gaps = (f"{one.noise:.5f} from {_NAMES[name]}" for name, one in result.against.items())
    yield f"KL gaps under {' and '.join(gaps)} are noise."
    yield f"The engine's attention has Q {'in FP8' if result.fp8_query else 'unquantised'}."
    rounding = "" if result.dtype == "float32" else ", whose own rounding adds to every figure"
    yield f"KL is against the model in {result.dtype}{rounding}."


def _kvq_attends(result: Verification) -> bool:
    return len(result.engine_attention) < result.layers


def _comparison(result: Verification) -> str:
    *_, judged = result.kl
    relations = (
        f"{_RELATIONS[one.verdict]} {_NAMES[name]}" for name, one in result.against.items()
    )
    return f"{_NAMES[result.kind_of(judged)]} is {', and '.join(relations)}"


def _sufficiency(result: Verification) -> str:
    verdict = "enough: its KL is within" if result.flag_is_enough else "not enough: its KL is above"
    return f"the flag alone is {verdict} {result.max_kl:g}"


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
