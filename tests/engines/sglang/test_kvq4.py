"""A kvq4 cache in SGLang's real server and its real fa3 backend, on the CPU references."""

from support.models import editing, save_model_with_key_offsets
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import TOKENS, errors_of, reuse_rows

pytestmark = NEEDS_SGLANG


def test_auto_fits_and_serves_it_on_two_ranks_with_a_sliding_pool_chunks_and_prefix_hits(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    shapes = {"head_dim": 64, "sliding_window": 40, "query_pre_attn_scalar": 64}
    model = save_model_with_key_offsets(
        tmp_path / "model", "gemma3_text", attention_bias=True, **layers, **shapes
    )
    with editing(model) as (weights, _):  # The norm would otherwise shrink all other channels.
        for name in (one for one in weights if one.endswith("k_norm.weight")):
            weights[name] += 14
    flags = ["--kv-cache-dtype=kvq4", "--profile=auto", "--dtype=bfloat16", "--page-size=4"]
    flags += ["--chunked-prefill-size=64", "--tp=2"]
    store = {"KVQ_PROFILE_DIR": str(tmp_path / "store"), "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    store["KVQ_SAMPLING_PERCENT"] = "10"  # Two samples a layer would be too noisy.
    store["KVQ_RECENT_TOKENS"] = ""
    with serving(model, tmp_path / "log", *flags, backend="fa3", **store) as server:
        replies = reuse_rows(server, TOKENS * 10, 300, key="secret")
        status = get(server, "status")
    assert [layer["cache_format"] for layer in status["layers"]] == ["kvq4"] * 2
    assert (status["recent_window"]["share"], status["warnings"]) == (1, [])
    assert status["recent_window"]["tokens"] == 128
    live_errors = [layer["live_error"] for layer in status["layers"]]
    assert all(one["drift"] < 2 for one in live_errors), live_errors
    errors = errors_of(model, *replies)
    assert errors[0] < errors[1], errors
