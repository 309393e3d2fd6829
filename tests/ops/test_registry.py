"""What every op owes torch: an honest schema, a fake, compilation, capture and no temporaries."""

import subprocess
import sys

import pytest
import torch

import kvq_plugin as kvq
import kvq_plugin.ops.attention.prefill  # Defines gather_context.
import kvq_plugin.shaping.latent_op  # Defines shape_latent.
import kvq_plugin.training  # Defines the FP4 ops.
from kvq_plugin.bench.shape import random_shaping
from kvq_plugin.ops import kernels
from kvq_plugin.ops.attention.window import RecentWindow, WindowShape
from kvq_plugin.shaping.op import shape_qk, write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables
from support.tensors import E4M3, E5M2, assert_same_bytes, paged

OPS = [
    "write_kv",
    "downcast_fp8",
    "append_paged_kv",
    "read_kv",
    "compute_scale",
    "quantize",
    "quantize_dynamic",
    "per_tensor_quant_fp8",
    "dequantize",
    "quantize per channel",
    "quantize_dynamic per token",
    "dequantize per token",
    "fake_quantize",
    "fake_quantize_dynamic",
    "quantize_fp4",
    "quantize_fp4_dynamic",
    "fp4_dge",
    "write_shaped_kv",
    "write_shaped_kv in kvq4",
    "shape_qk",
    "shape_latent",
    "write_recent",
    "gather_context",
]
ATTENTION = "decode_attention"  # It has a second launch, and a workspace that the card bounds.
# The maxima come first, in launches of their own.
TWO_PASS_OPS = ["quantize_dynamic per channel", "fake_quantize_dynamic per tensor"]


def op_of(name):
    return getattr(torch.ops.kvq, name.split()[0]).default


def kvq4_write_arguments(device, tokens):
    query, key, value, *outputs = (
        torch.randn(tokens, 2, 64, device=device).bfloat16() for _ in range(5)
    )
    codes = [torch.zeros(tokens, 2, 32, dtype=torch.uint8, device=device) for _ in range(2)]
    tables, scale = ShapingTables.of(random_shaping(2, 64), device), key.new_ones(1).float()
    cache = paged(codes, (scale, scale / 2), key.new_zeros(tokens, 2, 2).half())
    return (
        query, outputs[0], False, *tables, key, value, *cache.arguments(),
        torch.randperm(tokens, device=device), -1, kvq.WriteStats(2, device).buffer, outputs[1],
    )  # fmt: skip


def op_arguments(name, device, tokens=4):
    if name.endswith("kvq4"):
        return kvq4_write_arguments(device, tokens)
    # opcheck cannot compare FP8 tensors, so the codes are plain bytes.
    key, value = (torch.randn(tokens, 2, 16, device=device).bfloat16() for _ in range(2))
    k_codes, v_codes = (torch.ones_like(key, dtype=torch.uint8) for _ in range(2))
    k_scale, v_scale = (torch.tensor([scale], device=device) for scale in (0.02, 0.5))
    slots = torch.randperm(tokens, device=device)
    stats = kvq.WriteStats(2, device).buffer
    pages = (k_codes.unflatten(0, (-1, 2)), v_codes.unflatten(0, (-1, 2)))
    table = (
        slots * 0,
        slots,
        torch.arange(tokens // 2, device=device),
        slots.new_tensor([0, tokens // 2]),
    )
    x, y, q = key.flatten(1), value.flatten(1), k_codes.flatten(1)
    by_token, by_channel = (
        torch.rand(shape, device=device) + 1 for shape in ((tokens, 1), (1, 32))
    )
    query = key * 300
    shaped = (
        query,
        torch.zeros_like(query),
        True,
        *ShapingTables.of(random_shaping(2, 16), device),
    )
    write = (key, value, k_codes, v_codes, slots, k_scale, v_scale, -1, stats)
    integers = slots.int().new_tensor
    cache, block_table = (
        paged(pages, (k_scale, v_scale)),
        torch.arange(tokens // 2, device=device).int()[None],
    )
    lengths, starts = integers([tokens]), integers([0, tokens])
    window = RecentWindow.stack(1, 1, 2, WindowShape(cache.format, 2, 16), device)[0]
    recent = (window.ring.zero_(), window.contents, None, integers([[0, 0]]), integers([[0, 1]]))
    fresh = (key, value, *cache.arguments())
    gathered = (integers([[0, 0, 2, 0]]), starts, query, torch.zeros_like(query))
    return {
        "write_recent": (*fresh, *recent, block_table, lengths, starts, tokens, slots, -1, None),
        "gather_context": (*fresh, block_table, *gathered, None),
        ATTENTION: (
            key,
            value,
            *pages,
            block_table,
            lengths,
            k_scale,
            v_scale,
            tokens,
            0.3,
            *[None] * 6,
        ),
        "write_shaped_kv": (*shaped, *fresh, slots, -1, stats, None),
        "shape_qk": (*shaped, key, value, k_scale, stats),
        "shape_latent": (
            *key.split(8, -1),
            *value.split(8, -1),
            by_channel[0, :8],
            v_scale,
            *shaped[:2],
        ),
        "quantize per channel": (x, by_channel, q),
        "quantize_dynamic per token": (x, q, by_token),
        "quantize_dynamic per channel": (x, q, by_channel),
        "dequantize per token": (q, by_token, y),
        "fake_quantize": (x, k_scale, E4M3, y),
        "fake_quantize_dynamic": (x, by_token, E4M3, y),
        "fake_quantize_dynamic per tensor": (x, k_scale, torch.float16, y),
        "quantize_fp4": (x, None, True, y),
        "quantize_fp4_dynamic": (x, by_token, False, y),
        "fp4_dge": (x, by_token, x * 2, 5.0, 3.0, y),
        "append_paged_kv": (key, value, *pages, *(one.int() for one in table), k_scale, v_scale),
        "write_kv": write,
        "downcast_fp8": (key, value, k_codes, v_codes, k_scale, v_scale, slots, 1, 0),
        "read_kv": (k_codes, v_codes, slots, k_scale, v_scale, key, value),
        "compute_scale": (key, E4M3, k_scale),
        "quantize": (key, k_scale, k_codes),
        "quantize_dynamic": (key, k_codes, k_scale),
        "per_tensor_quant_fp8": (key, k_codes, k_scale, False),
        "dequantize": (k_codes, k_scale, key),
    }[name]


@pytest.mark.parametrize("name", [*OPS, ATTENTION])
def test_opcheck(name, device):
    results = torch.library.opcheck(op_of(name), op_arguments(name, device))
    assert set(results.values()) == {"SUCCESS"}


def every_function(qkv, pages, slots, scale, stats, fp8_dtype):
    _, key, value = (qkv * 2).split(2, dim=1)
    caches = pages.transpose(1, 2).split(16, dim=-1)
    kvq.write_kv(key, value, *caches, slots, scale, scale, stats=stats, fp8_dtype=fp8_dtype)
    read = kvq.read_kv(*caches, slots, scale, scale, torch.float32, fp8_dtype=fp8_dtype)
    rows = [torch.zeros(32, 2, 16, dtype=torch.uint8, device=qkv.device) for _ in range(2)]
    kvq.downcast_fp8(key, value, *rows, scale, scale, slots, 2, 1)
    rows += [
        torch.zeros(8, 32, dtype=torch.uint8, device=qkv.device),
        rows[0].new_zeros(2, 2, 4, 2, 16),
    ]
    kvq.write_mla(key[:, 0], value[:, 0], rows[2], slots, scale)
    table = torch.tensor([[1, 0], [0, 2]], dtype=torch.int32, device=qkv.device)
    kvq.append_paged_kv_cache(
        key, value, slots * 0, slots, rows[3], *table, slots, k_scale=scale, v_scale=scale
    )
    q, found = kvq.quantize(key)
    static, _ = kvq.quantize(value, kvq.compute_scale(value))
    output_q, output_s = torch.empty_like(qkv, dtype=E4M3), torch.empty_like(scale)
    kvq.per_tensor_quant_fp8(qkv, output_q, output_s, False)
    rows += [*kvq.quantize(key, per="token"), kvq.fake_quantize(value, per="token")]
    rows += [kvq.dequantize(*kvq.quantize(key[:, 0].t(), per="channel"), torch.float32)]
    return *read, *rows, kvq.dequantize(q, found, torch.float16), static, output_q, output_s


@pytest.mark.parametrize(("cache_dtype", "fp8_dtype"), [(E4M3, None), (torch.uint8, E5M2)], ids=str)
def test_compiles_into_one_graph(device, cache_dtype, fp8_dtype):
    compiled = torch.compile(every_function, fullgraph=True)
    for tokens in (3, 5):  # The second length compiles with a symbolic size.
        qkv = torch.randn(tokens, 6, 16, device=device).bfloat16()
        slots, scale = (
            torch.randperm(8, device=device)[:tokens],
            torch.tensor([0.03], device=device),
        )
        results = []
        for function in (compiled, every_function):
            pages = torch.zeros(2, 2, 4, 32, dtype=cache_dtype, device=device)
            stats = kvq.WriteStats(2, device)
            results.append(
                [*function(qkv, pages, slots, scale, stats, fp8_dtype), pages, stats.buffer]
            )
        for actual, expected in zip(*results, strict=True):
            assert_same_bytes(actual, expected)


def test_shaping_compiles_into_one_graph(device):
    def both(qkv, caches, slots, scale, stats):
        query, key, value = (qkv * 200).split(2, dim=1)
        write = (key, value, paged(caches, (scale, scale)), slots, tables)
        return write_shaped_kv(query, *write, stats=stats), *shape_qk(query, key, scale, tables)

    tables, scale = ShapingTables.of(random_shaping(2, 16), device), torch.ones(1, device=device)
    qkv, slots = torch.randn(3, 6, 16, device=device), torch.arange(3, device=device)
    results = []
    for function in (torch.compile(both, fullgraph=True), both):
        caches = [torch.zeros(4, 2, 16, dtype=E4M3, device=device) for _ in range(2)]
        stats = kvq.WriteStats(2, device)
        results.append([*function(qkv, caches, slots, scale, stats), *caches, stats.buffer])
    for actual, expected in zip(*results, strict=True):
        assert_same_bytes(actual, expected)


def test_every_op_is_listed():
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kvq::")}
    # The optimizer's op takes lists, and has tests of its own.
    assert defined - {op_of(name).name() for name in [*OPS, ATTENTION]} == {"kvq::adamw_step"}


def test_fakes_check_their_arguments():
    x = torch.empty(4, 8, device="meta")
    assert kvq.quantize(x)[0].shape == (4, 8)
    with pytest.raises(ValueError, match="scale must be on the same device as x"):
        kvq.quantize(x, torch.ones(1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*OPS, *TWO_PASS_OPS, ATTENTION])
def test_replays_from_a_graph(name):
    op = op_of(name)
    captured, eager = op_arguments(name, "cuda"), op_arguments(name, "cuda")
    op(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op(*captured)
    pairs = [pair for pair in zip(captured, eager, strict=True) if torch.is_tensor(pair[0])]
    for target, source in pairs:
        target.copy_(source)
    graph.replay()
    op(*eager)
    for actual, expected in pairs:
        assert_same_bytes(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_is_one_launch_with_no_temporary_that_grows(name):
    arguments = op_arguments(name, "cuda", tokens=2**18)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        op_of(name)(*arguments)
        torch.cuda.synchronize()
    (launch,) = (event.name for event in profile.events() if event.device_type.name == "CUDA")
    assert "kvq::" in launch
    assert torch.cuda.max_memory_allocated() - before <= 2048


@pytest.mark.skipif(kernels.library_path() is None, reason="built without kernels")
class TestLibrary:
    @pytest.mark.parametrize("name", [*OPS, ATTENTION])
    def test_registers_a_kernel(self, name):
        assert kernels.load() is None
        assert torch._C._dispatch_has_kernel_for_dispatch_key(op_of(name).name(), "CUDA")

    def test_needs_libtorch_and_no_cuda_library(self):
        """Without libtorch.so the stream symbol stays null, which only a GPU would show."""
        dynamic = subprocess.check_output(["readelf", "-d", kernels.library_path()], text=True)
        assert "[libtorch.so]" in dynamic
        assert "cuda" not in dynamic


def test_importing_loads_no_engine_or_server():
    code = "import sys, kvq_plugin; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "torch" in loaded
    assert not loaded & {"vllm", "sglang", "fastapi", "transformers", "typer", "pydantic"}
