"""The speed targets, judged on one run's measurements."""

import statistics
from collections.abc import Iterator

from kvq_plugin.bench import (
    adamw,
    append,
    attention,
    caches,
    launches,
    matrices,
    mla,
    mla_decode,
    sglang_pool,
    shape,
)
from kvq_plugin.bench.results import (
    COMPILED,
    FA4,
    FLASHINFER,
    FLASHMLA,
    KVQ,
    KVQ4,
    KVQ_JOINED,
    KVQ_POLLED,
    KVQ_PRECISE,
    KVQ_STATS,
    NVFP4,
    SGLANG,
    VLLM,
    VLLM_TRITON,
    XQA,
    Measurement,
    Results,
    Verdict,
)

NO_SLOWER = 1 / 1.03
LARGEST = 32768
_SERVING_TARGETS = (
    ("Polling: throughput kept", KVQ_POLLED, KVQ),
    ("Precise: share of stock FP8's throughput", KVQ_PRECISE, VLLM),
)


def judge(results: Results) -> list[Verdict]:
    verdicts = []
    for measurement in results.measurements:
        case = f"{measurement.shape}, {measurement.case}"
        ours = measurement.timings[KVQ].microseconds
        share_of_limit = results.limit_microseconds(measurement) / ours
        for target, measured, required in _TARGETS[measurement.suite](measurement, share_of_limit):
            met = None if measured is None else measured >= required
            verdicts.append(Verdict(target, case, measured, required, met))
    for run in results.serving:
        rates = {name: statistics.median(found) for name, found in run.tokens_per_second.items()}
        if run.required:
            stock, *others = rates
            for name in others:
                gain, target = rates[name] / rates[stock], f"{name} over stock FP8: {run.scenario}"
                verdicts.append(
                    Verdict(target, run.scenario, gain, run.required, gain >= run.required)
                )
            continue
        for target, contender, baseline in _SERVING_TARGETS:
            if contender in rates:
                kept = rates[contender] / rates[baseline]
                verdicts.append(Verdict(target, run.scenario, kept, 0.99, kept >= 0.99))
    return verdicts


# A target's name, the measured ratio and the least that it may be.
Check = tuple[str, float | None, float]


def _speedup(measurement: Measurement, *peers: str, ours: str = KVQ) -> float | None:
    """Over the fastest of `peers`. None unless all of them were timed."""
    if not all(peer in measurement.timings for peer in peers):
        return None
    fastest = min(measurement.timings[peer].microseconds for peer in peers)
    return fastest / measurement.timings[ours].microseconds


def _write(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    if measurement.shape == "8x128":
        if measurement.rows <= 64:
            yield "Write, small: speed-up over vLLM", _speedup(measurement, VLLM), 1.7
        if measurement.rows >= 8192:
            yield "Write, large: speed-up over vLLM", _speedup(measurement, VLLM), 4.0
        if measurement.rows == LARGEST:
            yield "Write: share of the bandwidth limit", share_of_limit, 0.9
    over_all = _speedup(measurement, VLLM, VLLM_TRITON, SGLANG)
    yield "Write: speed-up over the fastest peer", over_all, NO_SLOWER

    plain, counted = (measurement.timings[name].microseconds for name in (KVQ, KVQ_STATS))
    yield (
        "Write with stats: allowed time over its time",
        max(plain * 1.05, plain + 0.3) / counted,
        1,
    )


def _attention(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    rows, window_share = attention.rows_and_window_share(measurement)
    if measurement.rows >= 65536:
        peers = (FA4, XQA) if XQA in measurement.timings else (FA4,)
        speedup = _speedup(measurement, *peers)
        name, margin = ("up to 32", 1.03) if rows <= 32 else ("64", 1.3)
        yield (
            f"Attention, {name} rows: speed-up over the faster peer, the window's bytes aside",
            speedup and speedup * (1 + window_share),
            1 / margin,
        )
    if measurement.case == attention.LONG_BATCH and rows <= 32:
        name, required = {16: ("16", 1.4), 32: ("32", 1.0)}.get(rows, ("up to 8", 1.7))
        speedup = _speedup(measurement, FA4, ours=KVQ4)
        yield f"kvq4, {name} rows: speed-up over FlashAttention-4", speedup, required


def _launches(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    if measurement.case.startswith("1 x"):
        yield "A layer's launches at batch 1: speed-up over vLLM", _speedup(measurement, VLLM), 1


def _caches(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    yield "kvq4: speed-up over FLASHINFER's FP8", _speedup(measurement, VLLM, ours=KVQ4), 1.3
    yield "kvq4: speed-up over nvfp4", _speedup(measurement, NVFP4, ours=KVQ4), 3


def _static(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    yield "Static: speed-up over the faster peer", _speedup(measurement, VLLM, SGLANG), NO_SLOWER
    if measurement.rows == LARGEST:
        yield "Static: share of the bandwidth limit", share_of_limit, 0.95


def _dynamic(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    speedup, rows = _speedup(measurement, VLLM, SGLANG), measurement.rows
    if rows <= 16:
        yield "Dynamic, up to 16 rows: speed-up over the faster peer", speedup, 1.7
    elif required := {2048: 1.4, 8192: 1.2, LARGEST: 1.0}.get(rows):
        yield f"Dynamic, {rows:,} rows: speed-up over the faster peer", speedup, required


def _pool(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    speedup, name = _speedup(measurement, SGLANG), f"SGLang pool, {measurement.shape}"
    has_scales = measurement.shape == sglang_pool.WITH_SCALES
    if has_scales and measurement.rows <= 64:
        yield f"{name}, up to 64 tokens: speed-up", speedup, 4.0
    yield f"{name}: speed-up", speedup, 2.5 if has_scales else 1.5


def _append(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    yield "Append: speed-up over torch and FlashInfer", _speedup(measurement, FLASHINFER), 2.5


def _mla(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    yield "MLA: speed-up over vLLM", _speedup(measurement, *measurement.timings.keys() - {KVQ}), 1


def _mla_decode(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    rows = int(measurement.shape.split()[0])
    own, joined = (_speedup(measurement, FLASHMLA, ours=way) or 0 for way in (KVQ, KVQ_JOINED))
    if rows > 32 or measurement.case.startswith("1 x"):
        yield (
            "MLA decode, many rows or batch 1: the faster way over FlashMLA",
            max(own, joined),
            0.95,
        )
    else:
        name, required = ("32", 1.1) if rows == 32 else ("up to 16", 1.35)
        yield f"MLA decode, {name} rows: speed-up over FlashMLA", own, required


def _token(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    speedup = _speedup(measurement, VLLM)
    if measurement.rows <= 256:
        yield "Per token, up to 256 rows: speed-up over vLLM", speedup, 1.2
    yield "Per token: speed-up over vLLM", speedup, NO_SLOWER


def _channel(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    """Either target will do. Two passes move 5 bytes for each bf16 value, where one moves 3."""
    speedup, share = _speedup(measurement, COMPILED) or 0, share_of_limit * 5 / 3
    name = "Per channel: the better of speed-up over torch.compile / 1.3 and two-pass share / 0.85"
    yield name, max(speedup / 1.3, share / 0.85), 1


def _streaming(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    """Every column is a variant of kvq's, and the slowest is judged."""
    if measurement.rows == LARGEST:
        slowest = max(timing.microseconds for timing in measurement.timings.values())
        share = share_of_limit * measurement.timings[KVQ].microseconds / slowest
        suite = measurement.suite[0].upper() + measurement.suite[1:]
        yield f"{suite}: the slowest variant's share of the bandwidth limit", share, 0.9


def _adamw(measurement: Measurement, share_of_limit: float) -> Iterator[Check]:
    if measurement.shape.startswith("fp32"):
        yield "AdamW: speed-up over torch's fused", _speedup(measurement, adamw.TORCH_FUSED), 1.5
        yield "AdamW: share of the bandwidth limit", share_of_limit, 0.85


_TARGETS = {
    attention.SUITE: _attention,
    launches.SUITE: _launches,
    caches.SUITE: _caches,
    adamw.SUITE: _adamw,
    matrices.TOKEN: _token,
    matrices.CHANNEL: _channel,
    matrices.DEQUANTISE: _streaming,
    matrices.FAKE: _streaming,
    matrices.FP4: _streaming,
    matrices.FP4_BACKWARD: _streaming,
    sglang_pool.SUITE: _pool,
    append.SUITE: _append,
    mla.SUITE: _mla,
    mla_decode.SUITE: _mla_decode,
    shape.SUITE: lambda *_: iter(()),  # The precise suite has its target.
    "write": _write,
    "static": _static,
    "dynamic": _dynamic,
}
