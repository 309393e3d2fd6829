"""A plugin that checks, after each step of a real SGLang server, the last layer's recent window.

Every entry that attention may read must be near what the cache holds for that request and position,
as found through SGLang's own table. A stale entry is as far from it as any other token's.
"""

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from support.attention import window_entries

_counts = Counter()


def install(folder, *plugins):
    """The environment of a server that calls those functions, and reports to this folder."""
    package = folder / "kvq_audit-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: kvq-audit\nVersion: 0\n")
    entries = "".join(f"{one} = {__name__}:{one}\n" for one in plugins or ["register"])
    (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entries}")
    paths = [os.environ.get("PYTHONPATH", ""), folder, Path(__file__).parents[1]]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "KVQ_AUDIT": str(folder)}


def counts(folder):
    """Of all ranks."""
    return sum((Counter(json.loads(one.read_text())) for one in folder.glob("*.json")), Counter())


def sabotage(folder):
    """To show that the check can fail."""
    (folder / "sabotage").touch()


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    forward = "sglang.srt.model_executor.model_runner.ModelRunner.forward"
    HookRegistry.register(forward, _audited, HookType.AROUND)


def share_a_host():
    """Each node wants the first one's ports to be free, as they are on a host of its own."""
    from sglang.srt import server_args

    server_args.wait_port_available = lambda *_, **__: True


def exhaust_second_rank():
    """In the middle of a step of the fit, while the first rank is in the model's collectives."""
    from kvq_plugin.fit import moments

    sums = moments._head_sums

    def failing(*args):
        if torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("planted")
        return sums(*args)

    moments._head_sums = failing


def shorten_lengths():
    """A fault for the self-test to catch."""
    from kvq_plugin.engines.sglang.steps import Steps

    describe = Steps.batch_for

    def shortened(*args, **options):
        batch = describe(*args, **options)
        return replace(batch, seq_lens=batch.seq_lens - 1) if batch.decodes else batch

    Steps.batch_for = shortened


def _audited(stock, runner, step, *args, **kwargs):
    mode = step.forward_mode.name  # A mixed step is renamed on its way.
    output = stock(runner, step, *args, **kwargs)
    is_fitting = getattr(step, "kvq_requests", None) == ()
    if not (runner.is_draft_worker or is_fitting or mode == "IDLE"):
        folder = Path(os.environ["KVQ_AUDIT"])
        _check(runner, step, is_sabotaged=(folder / "sabotage").exists())
        _counts[mode] += 1
        _counts[f"{mode} in a graph"] += output.can_run_graph
        draft = folder / str(os.getpid())
        draft.write_text(json.dumps(_counts))
        draft.replace(draft.with_suffix(".json"))
    return output


def _check(runner, step, *, is_sabotaged):
    layer = [
        one
        for one in runner.model.modules()
        if hasattr(one, "kvq") and one.kvq.attention and one.kvq.attention.window
    ][-1]
    attention, pool = layer.kvq.attention, runner.token_to_kv_pool
    ring = attention.window.ring
    if is_sabotaged:
        ring.copy_(ring.roll(1, dims=2))
    drafted = step.forward_mode.is_target_verify() * len(step.input_ids) // step.batch_size
    rows = attention.leases[: step.batch_size, 0].long()
    back = torch.arange(1, ring.shape[2] + 1, device=rows.device)
    positions = (step.seq_lens + drafted)[:, None] - back
    is_readable = (positions >= attention.window.contents[rows, 1:2]) & (rows >= 0)[:, None]
    sequence, position = is_readable.nonzero()[:, 0], positions[is_readable]

    slots = runner.req_to_token_pool.req_to_token[step.req_pool_indices[sequence], position].long()
    buffers = pool.get_kv_buffer(layer.layer_id)[: ring.shape[-2]]  # A latent has K alone.
    sides = (one.view(torch.uint8)[slots] for one in buffers)
    cached = torch.stack(list(sides), dim=2).view(pool.dtype).float()
    entries = window_entries(ring, rows[sequence], position).clamp(-448, 448)
    distance = (entries - cached).norm(dim=(1, 3))
    _counts["entries"] += len(position)
    _counts["windows"] += int((rows >= 0).sum())
    _counts["stale"] += int((~(distance <= 0.25 * cached.norm(dim=(1, 3)))).any(1).sum())
