"""DDP and FSDP2 on two CPU processes. Run as a script, this file is one of them."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from kvq_plugin.training import FP8AdamW

RANKS = 2


def new_model():
    """Shards are uneven, hold different numbers of groups, and for the last layer are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 7), nn.Tanh(), nn.Linear(7, 65), nn.Linear(65, 1))


def train(model, optimizer, steps, rank):
    for step in steps:
        torch.manual_seed(step * RANKS + rank)
        optimizer.zero_grad()
        model(torch.randn(8, 40)).square().mean().backward()
        optimizer.step()


def shards_of(model):
    return [param.detach().to_local().clone() for param in model.parameters()]


def check_ddp(rank):
    """Returns the parameters, after checking that every rank has the same bytes."""
    model = nn.parallel.DistributedDataParallel(new_model(), gradient_as_bucket_view=True)
    train(model, FP8AdamW(model.parameters(), lr=0.01), range(6), rank)
    values = nn.utils.parameters_to_vector(model.parameters()).detach()
    first_ranks = values.clone()
    distributed.broadcast(first_ranks, 0)
    assert torch.equal(values, first_ranks)
    return values


def check_fsdp(rank, folder, from_ddp):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = fully_shard(new_model(), mesh=distributed.init_device_mesh("cpu", (RANKS,)))
        return model, FP8AdamW(model.parameters(), lr=0.01)

    def state_of(*pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    model, optimizer = sharded()
    train(model, optimizer, range(3), rank)
    checkpoint.save(state_of(model, optimizer), checkpoint_id=folder)
    own_copy = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, range(3, 6), rank)

    # Groups start at each shard, so the rounding differs a little from DDP's.
    start = nn.utils.parameters_to_vector(new_model().parameters())
    whole = torch.cat([param.full_tensor().flatten() for param in model.parameters()])
    assert (whole - from_ddp).norm() < 0.05 * (from_ddp - start).norm()
    for param in model.parameters():
        assert optimizer.state[param]["exp_avg"].shape == param.to_local().shape

    def from_checkpoint(*pair):
        checkpoint.load(state := state_of(*pair), checkpoint_id=folder)
        set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def from_own_copy(*pair):
        for target, state in zip(pair, own_copy, strict=True):
            target.load_state_dict(state)

    for load in (from_checkpoint, from_own_copy):
        load(*(resumed := sharded()))
        train(*resumed, range(3, 6), rank)
        torch.testing.assert_close(shards_of(resumed[0]), shards_of(model), rtol=0, atol=0)

    unsharded = new_model()
    with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
        from_checkpoint(unsharded, FP8AdamW(unsharded.parameters()))


def test_ddp_and_fsdp2_train_and_resume(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    workers = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment)
        for rank in range(RANKS)
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0] * RANKS
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    check_fsdp(rank, folder / "checkpoint", check_ddp(rank))
    distributed.destroy_process_group()
    # After FSDP2, torch keeps the group alive, and so gloo's threads. One that frees its last
    # tensor while Python shuts down asks for the GIL, and that aborts the process.
    os._exit(0)
