"""Workers' reports, made by the real op and runtime, for the code that lies above an engine."""

import torch

import kvq_plugin as kvq
from kvq_plugin.profile.identity import ModelIdentity
from kvq_plugin.runtime.counters import Counters
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import LayerState, SampledError, WorkerState

SCALE = 0.5  # clips above 224
BOTH_HEADS = HeadShard(0, 2, 2)


def worker_report(keys_by_layer, *, shard=BOTH_HEADS, replica="0", model="a-model", **layer_fields):
    """Each layer is written one token, whose K holds the given value in each head; V holds 1."""
    counters = Counters([shard.count] * len(keys_by_layer), torch.device("cpu"))
    layers = []
    for (index, values), stats in zip(keys_by_layer.items(), counters.layers, strict=True):
        if values is not None:
            key = torch.tensor(values, dtype=torch.float32).view(1, -1, 1).repeat(1, 1, 4)
            caches = torch.zeros(2, *key.shape, dtype=torch.uint8)
            scale = torch.tensor([SCALE])
            kvq.write_kv(
                key, torch.ones_like(key), *caches, torch.tensor([0]), scale, scale, stats=stats
            )
        fields = {"name": f"layers.{index}.attn", "cache_format": "float8_e4m3fn", **layer_fields}
        layers.append(
            LayerState(
                index=index,
                backend="FLASH_ATTN",
                heads=shard,
                reason=None,
                has_counters=True,
                source="profile",
                k_scale=[SCALE],
                v_scale=[SCALE],
                q_scale=2.0,
                **fields,
            )
        )
    state = WorkerState(
        engine="vLLM",
        versions={"kvq": kvq.__version__},
        kernels="PyTorch reference",
        model=ModelIdentity(name=model),
        profile=None,
        workers=1,
        replica=replica,
        layers=layers,
    )
    return state, counters.to_bytes()


def snapshot(**options):
    """Layer 1's second K head clips."""
    return merge([worker_report({0: [56, 200], 1: [float("nan"), 448]}, **options)])


def shaped_snapshot():
    """As under a `precise` profile. Layer 1 has clipped 7 values of Q. K's error is the fit's."""
    sampled = SampledError(samples=3, squares=(0.04**2, 0.01**2))
    fields = {"sampled_error": sampled, "expected_error": (0.04, 0.02)}
    state = snapshot(transforms=["offset", "rotation"], **fields)
    state.scales.layers[0].q_clipped, state.scales.layers[1].q_clipped = 0, 7
    return state
