"""Error against bytes for vLLM's small caches and ours, on 8,192 tokens of Python's reference.

    python tools/format_error.py MODEL PRECISE_PROFILE KVQ4_PROFILE

It writes docs/results/formats.json and formats.png. vLLM's 4-bit caches are simulated by their
rules, with Q in 16 bits.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor

import kvq_plugin as kvq
from kvq_plugin.evaluate.fp8_attention import Fp8Attention, Reading
from kvq_plugin.evaluate.verify import score
from kvq_plugin.formats.kvq4 import KVQ4
from kvq_plugin.sources.huggingface.model import load_model
from kvq_plugin.sources.protocol import Tap

RESULTS = Path(__file__).parent.parent / "docs" / "results"
TOKENS = 8192
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def int4_per_token_head(x: Tensor) -> Tensor:
    """Random signs and a Hadamard transform, and then 16 levels between the least and the most."""
    size, hadamard = x.shape[-1], torch.ones(1, 1)
    while len(hadamard) < size & -size:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5, hadamard)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    rotation = (signs * torch.block_diag(*[hadamard] * (size // len(hadamard)))).to(x)
    least, most = (x := x @ rotation).aminmax(dim=-1, keepdim=True)
    step = ((most - least) / 15).clamp_min(1e-6)
    zero = (-least / step).round().clamp(0, 15)
    return (((x / step + zero).round().clamp(0, 15) - zero) * step) @ rotation.T


def nvfp4(x: Tensor) -> Tensor:
    """E2M1 values, with an E4M3 scale for each 16."""
    blocks, levels = x.unflatten(-1, (-1, 16)), E2M1.to(x)
    scale = (blocks.abs().amax(-1, keepdim=True) / 6).clamp_max(448).to(torch.float8_e4m3fn).to(x)
    nearest = torch.bucketize(
        (blocks.abs() / scale).nan_to_num(0).contiguous(), (levels[1:] + levels[:-1]) / 2
    )
    return (levels[nearest] * blocks.sign() * scale).flatten(-2)


def rounding(rule: Callable[[Tensor], Tensor]) -> Tap:
    return lambda _, q, k, v, attend: attend(q, rule(k), rule(v))


@torch.inference_mode()
def measure(name: str, precise_path: str, kvq4_path: str) -> dict[str, dict[str, float]]:
    model = load_model(name, dtype="float32")
    precise, kvq4 = kvq.load_profile(precise_path), kvq.load_profile(kvq4_path)
    size, windowed = next(iter(kvq4.shaping.values())).head_size, Reading(False, 32)
    caches: dict[str, tuple[float, Tap]] = {  # the bytes of one head's K, and the rounding
        "vLLM fp8": (size, Fp8Attention(None, Reading(True))),
        "vLLM nvfp4": (size * 9 / 16, rounding(nvfp4)),
        "vLLM int4_per_token_head": (size / 2 + 4, rounding(int4_per_token_head)),
        "kvq, the flag alone": (size, Fp8Attention(None, windowed)),
        "kvq precise": (size, Fp8Attention(precise, windowed)),
        "kvq4": (KVQ4.bytes_per_head(size), Fp8Attention(kvq4, windowed)),
        "kvq4, window off": (KVQ4.bytes_per_head(size), Fp8Attention(kvq4, Reading(False))),
    }
    tokens = model.tokenizer("\n".join(topics.values())[:100_000]).input_ids[:TOKENS]
    kls = score(model, tokens, {name: tap for name, (_, tap) in caches.items()}, None)[0, 1:]
    vectors = 2 * sum(one.heads for one in kvq4.shaping.values())
    return {
        name: {"bytes_per_token": vectors * head_bytes, "kl": float(kl.mean())}
        for (name, (head_bytes, _)), kl in zip(caches.items(), kls, strict=True)
    }


def plot(model: str, caches: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot(
        title=f"{Path(model).name}, {TOKENS:,} tokens",
        xlabel="Bytes a token",
        ylabel="KL from the unquantised model (nats)",
        yscale="log",
    )
    for name, cache in caches.items():
        place = (cache["bytes_per_token"], cache["kl"])
        axes.plot(*place, "o", color="#0072b2" if name.startswith("kvq") else "#d55e00")
        axes.annotate(name, place, xytext=(7, -3), textcoords="offset points")
    axes.set_xlim(0, 1.3 * max(cache["bytes_per_token"] for cache in caches.values()))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS / "formats.png", dpi=110)


if __name__ == "__main__":
    found = measure(*sys.argv[1:])
    report = {"model": sys.argv[1], "tokens": TOKENS, "caches": found}
    (RESULTS / "formats.json").write_text(json.dumps(report, indent=1) + "\n")
    plot(sys.argv[1], found)
