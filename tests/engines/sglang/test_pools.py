"""SGLang's real pool classes, with the plugin loaded by SGLang's own loader."""

import functools
import inspect
import json
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang")

from sglang.srt.mem_cache.kv.layout.mha import MHASubPoolSpec, MHAView
from sglang.srt.mem_cache.kv.memory.arena import ArenaBand, KVArena
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_loader.weight_utils import kv_cache_scales_loader
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry

import kvq_plugin as kvq
from kvq_plugin.engines.sglang import patches, writer
from kvq_plugin.profile.native import save_profile
from support.commands import succeed
from support.models import make_profile
from support.tensors import E4M3, E5M2, assert_same_bytes, oracle_codes

HEADS, HEAD_SIZE, PAGE_SIZE = 2, 64, 4
LAYER = SimpleNamespace(layer_id=1)


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    load_plugins()


def mha_pool(device, dtype=E4M3, **options):
    return MHATokenToKVPool(32, PAGE_SIZE, dtype, HEADS, HEAD_SIZE, 2, device, False, **options)


def unified_pool(device, dtype=E4M3):
    spec = MHASubPoolSpec(
        name="full",
        layer_num=2,
        grow_direction="down",
        head_num=HEADS,
        head_dim=HEAD_SIZE,
        store_dtype=torch.uint8,
        kv_cache_dtype=dtype,
    )
    entry = spec.entry_bytes()
    band = ArenaBand(
        name="full",
        entry_bytes=entry,
        unit_entries=PAGE_SIZE,
        grow_direction="down",
        zero_on_handout=True,
    )
    arena = KVArena(
        bands=[band], total_bytes=36 * entry, sink_bytes=PAGE_SIZE * entry, device=device
    )
    arena.raw.zero_()
    return MHAView(arena=arena, spec=spec, page_size=PAGE_SIZE, model_layer_ids=(0, 1))


POOLS = {
    "nhd": mha_pool,
    "hnd": lambda *arguments: mha_pool(*arguments, kv_cache_layout="hnd"),
    "narrow_v": lambda *arguments: mha_pool(*arguments, v_head_dim=32),
    "unified": unified_pool,
}


def inputs(pool, device, slots=(9, 0, 22)):
    key = torch.randn(len(slots), HEADS, pool.head_dim, device=device).bfloat16()
    value = torch.randn(len(slots), HEADS, pool.v_head_dim, device=device).bfloat16()
    return KVWriteLoc(torch.tensor(slots, device=device), physical=True), key, value


def by_slot(pool, buffer):
    return (buffer.transpose(1, 2).flatten(0, 1) if pool.use_hnd else buffer).view(torch.uint8)


@pytest.mark.parametrize(
    "feature",
    ["START", "WRITE", "PROFILE", "ENDPOINT", "WEIGHT_UPDATES", "ATTENTION", "ADDED_FORMATS"],
)
def test_every_hook_has_its_signature_and_applied(feature):
    assert patches.problem(getattr(patches, feature)) is None


def test_a_changed_or_missing_hook_turns_off_its_feature(monkeypatch):
    hook = patches.WRITE[0]
    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {hook.path})
    assert patches.problem(patches.WRITE) == f"the hook on {hook.path} did not apply"

    registered = []
    monkeypatch.setattr(patches, "_changed", {})
    monkeypatch.setattr(HookRegistry, "register", lambda target, *_: registered.append(target))
    monkeypatch.setattr(MHATokenToKVPool, "set_kv_buffer", lambda self, layer, kv: None)
    patches.install()
    assert patches.problem(patches.WRITE).endswith(
        "set_kv_buffer has changed: it takes (self, layer, kv)"
    )
    assert [one for one in patches.WRITE if one.path in registered] == []
    assert patches.ENDPOINT[0].path in registered


def test_a_new_optional_parameter_is_accepted_and_its_use_goes_to_sglang(monkeypatch):
    seen = []

    def stock(
        self, layer, loc_info, cache_k, cache_v, k_scale=None, v_scale=None,
        layer_id_override=None, dcp_kv_mask=None, bias=None,
    ):  # fmt: skip
        seen.append(bias)

    monkeypatch.setattr(MHATokenToKVPool, "set_kv_buffer", stock)
    assert patches.WRITE[0].change() is None
    pool = POOLS[next(iter(POOLS))]("cpu", E4M3)
    write = functools.partial(patches.WRITE[0].resolve(), stock, pool, LAYER, *inputs(pool, "cpu"))
    write(bias=None)
    assert (seen, bool(pool.get_key_buffer(1).view(torch.uint8).any())) == ([], True)
    write(bias=1)
    write(None, None, None, None, 2)
    assert seen == [1, 2]


@pytest.mark.parametrize("scales", ["none", "floats", "tensors"])
@pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("kind", POOLS)
def test_pools_get_our_bytes_and_keep_their_inputs_and_slot_0(device, kind, fp8, scales):
    pool = POOLS[kind](device, fp8)
    slots, key, value = inputs(pool, device)
    key[1] = float("nan")
    values = (1.0, 1.0) if scales == "none" else (0.3, 0.07)
    passed = {"none": (), "floats": values, "tensors": torch.tensor(values, device=device)}[scales]
    originals = key.clone(), value.clone()
    pool.set_kv_buffer(LAYER, slots, key, value, *passed)

    for buffers, rows, original, scale in zip(
        (pool.k_buffer, pool.v_buffer), (key, value), originals, values, strict=True
    ):
        assert_same_bytes(rows, original)
        expected = torch.zeros_like(by_slot(pool, buffers[1]), device="cpu")
        expected[[9, 22]] = oracle_codes(rows[[0, 2]], torch.tensor(scale), fp8)
        assert_same_bytes(by_slot(pool, buffers[1]), expected)
        assert not by_slot(pool, buffers[0]).any()


@pytest.mark.parametrize("kind", ["nhd", "hnd", "unified"])
def test_without_scales_the_bytes_are_stocks(device, kind):
    ours, theirs = POOLS[kind](device), POOLS[kind](device)
    arguments = inputs(ours, device, slots=(5, 30, 17))
    ours.set_kv_buffer(LAYER, *arguments)
    inspect.unwrap(type(theirs).set_kv_buffer)(theirs, LAYER, *arguments)
    assert ours.k_buffer[1].view(torch.uint8).any()
    assert_same_bytes(ours.k_buffer[1], theirs.k_buffer[1])
    assert_same_bytes(ours.v_buffer[1], theirs.v_buffer[1])


def test_a_sliding_window_layer_is_counted_though_its_pool_does_not_name_it(device, monkeypatch):
    pool = SWAKVPool(32, 16, PAGE_SIZE, E4M3, HEADS, HEAD_SIZE, [1], [0], device)
    writes = writer.SglangHooks(stats=kvq.WriteStats(HEADS, device))
    monkeypatch.setitem(writer.hooks_by_buffer, pool.get_key_buffer(1).data_ptr(), writes)
    slots, key, value = inputs(pool.swa_kv_pool, device)
    slots.window_locs = {pool.WINDOW_SUB_POOL: torch.tensor([3, 0, 7], device=device)}
    for layer_id in (0, 1):
        pool.set_kv_buffer(SimpleNamespace(layer_id=layer_id), slots, key, value, 0.5, 0.25)
    assert writes.stats.read().tokens == 2
    assert_same_bytes(pool.get_value_buffer(1)[7], oracle_codes(value[2], torch.tensor(0.25), E4M3))
    assert_same_bytes(pool.get_key_buffer(0)[22], oracle_codes(key[2], torch.tensor(0.5), E4M3))


def test_other_dtypes_and_unphysical_slots_stay_with_sglang():
    pool = mha_pool("cpu", torch.bfloat16)
    assert writer.obstacle(pool) == "its cache dtype is bfloat16"
    slots, key, value = inputs(pool, "cpu")
    if not torch.cuda.is_available():  # With a GPU, SGLang's own write takes only CUDA tensors.
        pool.set_kv_buffer(LAYER, slots, key, value)
        assert torch.equal(pool.k_buffer[1][9], key[0])
    with pytest.raises(ValueError, match="not marked physical"):
        unified_pool("cpu").set_kv_buffer(LAYER, slots.loc, key, value)


@pytest.mark.parametrize("joined", [False, True])
def test_mla_pools_store_both_parts(device, joined):
    pool = MLATokenToKVPool(32, 1, E4M3, 512, 64, 2, device, False, dcp_replicated=True)
    rows, slots = (
        torch.randn(3, 1, 576, device=device).bfloat16(),
        torch.tensor([4, 0, 8], device=device),
    )
    layer = SimpleNamespace(layer_id=1, kvq=writer.SglangHooks())
    if joined:
        pool.set_kv_buffer(layer, slots, rows, rows[..., :512])
    else:
        pool.set_mla_kv_buffer(layer, slots, *rows.split([512, 64], dim=-1))
    assert layer.kvq.was_written
    assert_same_bytes(pool.kv_buffer[1][[4, 8]], oracle_codes(rows[[0, 2]], torch.ones(1), E4M3))
    assert not pool.kv_buffer[1][0].any()


def test_an_mla_pool_with_block_scales_stays_with_sglang():
    pool = MLATokenToKVPool(
        32, 1, E4M3, 512, 64, 1, "cpu", False, use_dsa=True, override_kv_cache_dim=656
    )
    assert writer.obstacle(pool) == "its cache has block scales of its own"


@pytest.mark.gpu
def test_a_captured_graph_follows_its_slots_and_scales():
    pool, scales = mha_pool("cuda"), torch.ones(2, device="cuda")
    slots, key, value = inputs(pool, "cuda", slots=(0, 0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        pool.set_kv_buffer(LAYER, slots, key, value, scales[0], 0.123)
    slots.loc[1], scales[0] = 6, 0.4
    graph.replay()
    assert_same_bytes(pool.k_buffer[1][6], oracle_codes(key[1], torch.tensor(0.4), E4M3))
    assert_same_bytes(pool.v_buffer[1][6], oracle_codes(value[1], torch.tensor(0.123), E4M3))


def test_sglangs_own_loader_reads_the_export(tmp_path):
    save_profile(make_profile(), tmp_path / "p")
    succeed("export", tmp_path / "p", "--to", "sglang-json", "--tp", 2, "-o", tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())["model_type"] == "llama"
    loaded = kv_cache_scales_loader(str(tmp_path / "s.json"), 1, 2, 3, "llama")
    assert dict(loaded) == {0: 0.140625, 1: 0.265625, 2: 0.390625}
