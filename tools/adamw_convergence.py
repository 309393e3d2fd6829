"""Trains a small byte-level transformer with each optimizer, and records the loss curves.

python tools/adamw_convergence.py TEXT OUTPUT    # writes OUTPUT.json and OUTPUT.png
"""

import argparse
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kvq_plugin.files import write_atomically
from kvq_plugin.training.adamw import FP8AdamW

BASELINE = "torch.optim.AdamW"
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    BASELINE: partial(torch.optim.AdamW, fused=True),
    "FP8AdamW": FP8AdamW,
    'FP8AdamW(arithmetic="coat")': partial(FP8AdamW, arithmetic="coat"),
}
LAYERS, WIDTH, HEADS, CONTEXT, BATCH = 4, 256, 4, 128, 32
LR, WEIGHT_DECAY, WARM_UP, EVALUATIONS = 1e-3, 0.1, 100, 20
HELD_OUT_EVERY, HELD_OUT_WINDOWS = 20, 1024


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False))
        for param in self.parameters():
            if param.dim() == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss, in nats a byte."""
        with torch.autocast(windows.device.type, torch.bfloat16, cache_enabled=False):
            logits = self.head(self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight))
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, 3 * WIDTH))
        self.out = linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), linear(WIDTH, 4 * WIDTH), nn.GELU(), linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(x)
        return out


def split(text: bytes, device: torch.device) -> tuple[Tensor, Tensor]:
    """Training and held-out windows, which share no byte."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    windows = windows.unfold(0, CONTEXT + 1, CONTEXT + 1).to(device)
    is_held_out = torch.arange(len(windows), device=device) % HELD_OUT_EVERY == 0
    held_out = windows[is_held_out]
    return windows[~is_held_out], held_out[:: math.ceil(len(held_out) / HELD_OUT_WINDOWS)]


def train(name: str, data: tuple[Tensor, Tensor], steps: int, seed: int) -> dict[int, float]:
    """The held-out loss by step. The seed alone fixes the first weights and the batches."""
    windows, held_out = data
    torch.manual_seed(seed)
    model = Transformer().to(windows.device)
    epochs = [torch.randperm(len(windows)) for _ in range(math.ceil(steps * BATCH / len(windows)))]
    order = torch.cat(epochs)[: steps * BATCH].view(steps, BATCH).to(windows.device)
    optimizer = OPTIMIZERS[name](model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / steps)),
    )
    batch = windows[order[0]]

    def find_gradients() -> None:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    run = _captured(find_gradients) if batch.is_cuda else find_gradients
    losses = {}
    for step in range(1, steps + 1):
        torch.index_select(windows, 0, order[step - 1], out=batch)
        run()
        optimizer.step()
        schedule.step()
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                losses[step] = round(model(held_out).item(), 5)
    return losses


def _captured(function: Callable[[], None]) -> Callable[[], None]:
    """A model this small would otherwise wait for Python."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def compare(text: bytes, steps: int, seeds: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """The results so far, after each seed."""
    data = split(text, device)
    curves: dict[str, list[list[float]]] = {name: [] for name in OPTIMIZERS}
    for seed in range(seeds):
        for name, runs in curves.items():
            losses = train(name, data, steps, seed)
            runs.append(list(losses.values()))
            print(f"seed {seed}, {name}: final loss {losses[steps]:.4f}")
        yield {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "torch": torch.__version__,
            "text": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()},
            "steps": list(losses),
            "held_out_loss": curves,
        }


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    baseline = torch.tensor(results["held_out_loss"][BASELINE])
    styles = (("#d55e00", "-"), ("#0072b2", "--"), ("#009e73", ":"))
    for (name, runs), (colour, dashes) in zip(
        results["held_out_loss"].items(), styles, strict=True
    ):
        losses = torch.tensor(runs)
        curves.plot(results["steps"], losses.mean(0), dashes, color=colour, label=name)
        gaps.plot(results["steps"], (losses / baseline - 1).T * 100, dashes, color=colour)
    curves.set(title="Held-out loss, mean of the seeds", xlabel="step", ylabel="nats a byte")
    gaps.set(title=f"Against {BASELINE}, each seed", xlabel="step", ylabel="%")
    curves.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="any text file; 10 MB lasts for 2,000 steps")
    parser.add_argument("output", type=Path, help="where to write, without a suffix")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    if not options.text.is_file() or options.text.stat().st_size < 2 * (CONTEXT + 1):
        parser.error(f"{options.text} must be a file of at least {2 * (CONTEXT + 1)} bytes")
    if min(options.steps, options.seeds) < 1 or not options.output.parent.is_dir():
        parser.error("steps and seeds must be at least 1, and the output's folder must exist")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for results in compare(options.text.read_bytes(), options.steps, options.seeds, device):
        contents = json.dumps(results, indent=1) + "\n"
        write_atomically(Path(f"{options.output}.json"), contents.encode())
    plot(results, Path(f"{options.output}.png"))


if __name__ == "__main__":
    main()
