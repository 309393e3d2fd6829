"""`kvq demo`."""

from typing import Annotated

import typer

from kvq_plugin.errors import InputError
from kvq_plugin.ops import kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def demo(
    prompt: Annotated[str, typer.Option(help="What to ask the model.")] = PROMPT,
    tokens: Annotated[int, typer.Option(min=1, max=2048, help="The most to generate.")] = 64,
) -> None:
    """Generate text through a paged FP8 cache, and compare it with an unquantised one."""
    from kvq_plugin.demo.compare import compare_caches, load_model

    try:
        model, tokenizer = load_model(MODEL)
    except OSError as error:
        raise InputError(f"could not download {MODEL}: {error}") from error
    comparison = compare_caches(model, tokenizer, prompt, tokens)

    writer = "the PyTorch reference, on the CPU"
    if model.device.type == "cuda":
        writer = f"the PyTorch reference: {why}" if (why := kernels.load()) else "the CUDA kernel"
    saved = 1 - comparison.fp8_bytes / comparison.unquantised_bytes
    typer.echo(
        f"{MODEL}\n\n> {prompt}\n{comparison.text}\n\n"
        f"Cache      FP8 E4M3 in pages, written by kvq.write_kv ({writer})\n"
        f"Memory     {comparison.fp8_bytes:,} bytes a token against "
        f"{comparison.unquantised_bytes:,} in bfloat16: {saved:.0%} saved\n"
        f"Agreement  the unquantised cache picks the same next token at {comparison.same_tokens} "
        f"of {comparison.tokens} steps ({comparison.same_tokens / comparison.tokens:.0%}); "
        f"mean KL {comparison.mean_kl:.4f} nats"
    )
