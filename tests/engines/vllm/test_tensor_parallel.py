"""kvq's attention in real vLLM layers, one tensor-parallel rank after another, on the CPU."""

import pytest
import torch

from support.vllm_cpu import HEADS, KV_HEADS, add_layer, make_config, snapshot
from support.vllm_steps import allocate, random_qkv, sized, stepper

# isort: split
from vllm.distributed import parallel_state

from support.models import make_kvq4_profile, make_shaped_profile

SETUPS = {
    "the flag alone": ("fp8", None),
    "precise": ("fp8", make_shaped_profile),
    "kvq4": ("kvq4", make_kvq4_profile),
}


@pytest.fixture(autouse=True)
def _short_window(hopper, monkeypatch):
    monkeypatch.setenv("KVQ_ATTENTION", "kvq")
    monkeypatch.setenv("KVQ_RECENT_TOKENS", "4")  # so that the cache is read too


@pytest.mark.parametrize("ranks", [2, 4])  # With four, two ranks hold each KV head.
@pytest.mark.parametrize(("dtype", "profile"), SETUPS.values(), ids=SETUPS)
def test_the_ranks_together_give_one_workers_output(
    model, use_profile, monkeypatch, dtype, profile, ranks
):
    if profile:
        use_profile(profile())
    query, key, value = random_qkv()

    def serve(rank, ranks):
        config = make_config(dtype, model)
        config.parallel_config.tensor_parallel_size = ranks
        monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_rank", lambda: rank)
        kv_heads = max(KV_HEADS // ranks, 1)
        layer = add_layer(config, heads=HEADS // ranks, kv_heads=kv_heads)
        worker, _ = sized(config, 2**24)
        allocate(config, layer, "LBHNC")
        own = (x.narrow(1, rank * KV_HEADS // ranks, kv_heads) for x in (key, value))
        step = stepper(config, worker, layer, (query.chunk(ranks, 1)[rank], *own))
        return worker, torch.cat([step(*span)[0] for span in ((0, 8), (8, 16), (16, 17), (17, 20))])

    _, whole = serve(0, 1)
    workers, parts = zip(*(serve(rank, ranks) for rank in range(ranks)), strict=True)
    torch.testing.assert_close(torch.cat(parts, dim=1), whole, rtol=0, atol=2e-3)
    status = snapshot(*workers).status
    assert (status.recent_window.share, status.warnings) == (1, [])
