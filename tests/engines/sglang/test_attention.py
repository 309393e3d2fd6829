"""kvq's attention in SGLang's real server and its real fa3 backend, on the CPU.

PyTorch computes what FlashAttention-3 would for prefill. test_attention_on_gpu.py has the kernel.
"""

from support import sglang_audit
from support.commands import succeed
from support.models import least_text, save_model_with_key_offsets
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import TOKENS, decode, errors_of, regret_in_mixed_batches, reuse_rows

pytestmark = NEEDS_SGLANG


def test_two_ranks_with_mixed_batches_prefix_hits_retraction_and_too_few_rows(tmp_path):
    model, audit = save_model_with_key_offsets(tmp_path / "model"), tmp_path / "audit"
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    flags = ["--profile", tmp_path / "p", "--tp=2", "--dtype=float16"]
    flags += ["--chunked-prefill-size=64", "--enable-mixed-chunk"]
    environment = sglang_audit.install(audit) | {
        "KVQ_ATTENTION": "kvq",
        "KVQ_RECENT_TOKENS": "6",  # 2% of the cache then holds three windows.
        "KVQ_TEST_SPAWN": "1",  # Each process then loads the plugin by itself.
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "20",
    }
    with serving(model, tmp_path / "log", *flags, backend="fa3", **environment) as server:
        replies = reuse_rows(server, TOKENS * 3, 90, key="secret")
        regret = regret_in_mixed_batches(server, model, TOKENS[::-1] * 3, 140, key="secret")
        status, counts = get(server, "status"), sglang_audit.counts(audit)
        sglang_audit.sabotage(audit)
        decode(server, [TOKENS[:20]], key="secret", new=2)
    assert counts["stale"] == 0 < min(counts["entries"], counts["MIXED"], counts["DECODE"])
    assert sglang_audit.counts(audit)["stale"] > 0
    assert any(reply.details["num_retractions"] for reply in replies)
    assert (status["workers"], status["warnings"]) == (2, [])
    assert "kvq attends in 3 of 3 layers." in server.log.read_text()
    assert status["recent_window"]["requests"] == 3
    assert 0.4 < status["recent_window"]["share"] < 1
    errors = errors_of(model, *replies)
    assert errors[0] < errors[1] / 4, errors
    assert regret < 0.02


def test_a_planted_fault_leaves_a_profile_to_sglangs_kernel(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=2)
    text = least_text(tmp_path)
    succeed("calibrate", model, "--recipe=precise", "--text", text, "-o", tmp_path / "p")
    flags = ["--profile", tmp_path / "p", "--dtype=bfloat16"]
    fault = sglang_audit.install(tmp_path / "fault", "shorten_lengths")
    with serving(model, tmp_path / "log", *flags, backend="fa3", **fault) as server:
        replies, status = decode(server, [TOKENS], key="secret"), get(server, "status")
    assert "failed its self-test: in a decode" in status["warnings"][-1]
    assert (status["mode"], status["recent_window"]) == ("write", None)
    errors = errors_of(model, *replies)
    assert errors[0] < errors[1] / 2, errors
