"""`kvq demo`."""

from typing import Annotated

import torch
import typer

from kvq_plugin.cli.output import print_table, progress_bar
from kvq_plugin.ops import kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def demo(
    prompt: Annotated[str, typer.Option(help="What to ask the model.")] = PROMPT,
    tokens: Annotated[int, typer.Option(min=1, max=2048, help="The most to generate.")] = 64,
) -> None:
    """Generate text through a paged FP8 cache: stock FP8 and kvq, side by side.

    It first fits the default profile to a small model, which takes about a minute on two cores.
    """
    from kvq_plugin.demo.generate import chat_tokens, reply
    from kvq_plugin.demo.paged_cache import PagedFp8Cache, PlainCache
    from kvq_plugin.evaluate.fp8_attention import Reading
    from kvq_plugin.evaluate.verify import verify
    from kvq_plugin.fit import precise
    from kvq_plugin.fit.settings import Settings
    from kvq_plugin.ops.attention.window import DEFAULT_TOKENS
    from kvq_plugin.sources.huggingface.model import load_model
    from kvq_plugin.sources.protocol import Tap

    has_gpu = (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= kernels.MIN_CAPABILITY
    )
    model = load_model(MODEL, device="cuda" if has_gpu else "cpu")
    start = chat_tokens(model, prompt, tokens)
    with progress_bar("Calibrating") as advance:
        profile = precise.calibrate(model, Settings(recipe="precise"), on_progress=advance)
    with progress_bar("Comparing") as advance:
        found = verify(
            model, profile, length=512, max_tokens=1024, tests_recall=False, on_progress=advance
        )
    plain = PlainCache()
    stock, ours = Reading(fp8_query=True), Reading(False, DEFAULT_TOKENS)
    variants = ((None, stock), (None, ours), (profile, ours))
    fp8 = [PagedFp8Cache(one, reading, len(start) + tokens) for one, reading in variants]
    caches: list[Tap] = [plain, *fp8]
    replies = [reply(model, cache, start, tokens) for cache in caches]

    typer.echo(f"{MODEL}\n\n> {prompt}")
    bf16_bytes = 2 * plain.values_per_token()
    rows = [
        ["Reply", *replies],
        ["Bytes a token", f"{bf16_bytes:,} (bf16)", *(f"{c.bytes_per_token():,}" for c in fp8)],
        ["KL (nats)", "0", *(f"{found.kl[name]:.5f}" for name in found.kl)],
        ["Same top token", "100%", *(f"{found.top1[name]:.1%}" for name in found.kl)],
    ]
    print_table(["", "Unquantised", "Stock FP8", "kvq, no profile", "kvq, default"], rows)
    gain = {name: found.kl["stock"] / kl for name, kl in found.kl.items()}
    writer = "the PyTorch references, on the CPU"
    if has_gpu:
        writer = f"the PyTorch references: {why}" if (why := kernels.load()) else "the CUDA kernels"
    typer.echo(
        f"Where kvq's attention serves, the default has {gain['profile']:.1f} times less error "
        f"than stock FP8, over {found.tokens:,} tokens that calibration did not see.\n"
        f"With no profile (KVQ_PROFILE=none), kvq has {gain['kvq']:.1f} times less.\n"
        f"kvq also keeps the last {DEFAULT_TOKENS} tokens unrounded. "
        f"The FP8 caches were written by {writer}."
    )
