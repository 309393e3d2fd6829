"""A verification in words: what it found, and what that holds for."""

from collections import Counter
from collections.abc import Iterator

from kvq_plugin.evaluate.verification import FP8, Verification

_NAMES = {
    "stock": "stock FP8",
    "kvq": "KVQ_PROFILE=none",
    "default": "the default",
    "profile": "the profile",
    "kvq4": "the kvq4 cache",
}
_RELATIONS = {"better": "better than", "same": "within the noise of", "worse": "worse than"}


def headline(result: Verification) -> str:
    has_profile = "profile" in result.kl
    has_failed = result.verdict == "worse" if has_profile else result.flag_is_enough is False
    if result.is_inside_window and not has_failed:
        return "No verdict: the sequences are too short to test the cache."
    *_, judged = result.kl
    finding = _sufficiency(result, judged) if _leads_with_limit(result) else _comparison(result)
    whose = (
        "where kvq's attention serves" if _kvq_attends(result) else "with the engine's attention"
    )
    return f"{_sentence(finding)} That holds for up to {result.length:,} tokens, {whose}."


def findings(result: Verification) -> Iterator[str]:
    """What the headline leaves out."""
    yield from caveats(result)
    *_, judged = result.kl
    has_profile, recall = judged == "profile", result.recall
    if _leads_with_limit(result) and not result.is_inside_window:
        if has_profile or _kvq_attends(result):
            yield _sentence(_comparison(result))
        if recall and recall.kl[judged] > result.max_kl >= result.kl[judged]:
            yield (
                f"The recall KL of {_NAMES[result.kind_of(judged)]} is above {result.max_kl:g}, "
                "so answers that copy from far back may differ."
            )
    if has_profile and result.flag_is_enough is not None:
        yield f"Under the same conditions, {_sufficiency(result, 'kvq')}."
    if not has_profile and result.flag_is_enough is False and not result.fit_failure:
        yield "This model needs the default profile: leave KVQ_PROFILE unset."


def caveats(result: Verification) -> Iterator[str]:
    """Where a server or the text is not what was asked for."""
    if result.refusal:
        yield f"An engine would not start: {result.refusal}."
    if result.fit_failure:
        yield (
            "No profile could be fitted, so the default is the same as KVQ_PROFILE=none: "
            f"{result.fit_failure.rstrip('.')}."
        )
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
            f"Where the engine's attention serves, KVQ_PROFILE=none is stock FP8, whose KL is "
            f"{side} {result.max_kl:g}. --attention stock measures a profile there."
        )
    if result.is_default_profile:
        yield "The default profile, fitted here on the built-in text. An engine fits its own."
    elif result.profile_sha256:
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


def _leads_with_limit(result: Verification) -> bool:
    """A named profile, kvq4 and a default that does harm lead with their comparison instead."""
    if "profile" not in result.kl:
        return True
    return result.kind_of("profile") == "default" and result.verdict != "worse"


def _comparison(result: Verification) -> str:
    *_, judged = result.kl
    relations = (
        f"{_RELATIONS[one.verdict]} {_NAMES[name]}" for name, one in result.against.items()
    )
    return f"{_NAMES[result.kind_of(judged)]} is {', and '.join(relations)}"


def _sufficiency(result: Verification, variant: str) -> str:
    is_enough = result.kl[variant] <= result.max_kl
    verdict = "enough: its KL is within" if is_enough else "not enough: its KL is above"
    return f"{_NAMES[result.kind_of(variant)]} is {verdict} {result.max_kl:g}"


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
