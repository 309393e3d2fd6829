"""MLA in SGLang's real server, on the CPU. PyTorch computes what FlashAttention-3 would."""

import pytest

from support import sglang_audit
from support.architectures import SMALL_MLA, save_deepseek
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import TOKENS, decode, errors_of, reuse_rows

pytestmark = NEEDS_SGLANG


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_deepseek(tmp_path_factory.mktemp("model"), latent_gain=2**-10, **SMALL_MLA)


def test_the_flag_alone_fits_and_attends_after_each_way_to_prefill(model, tmp_path):
    audit = tmp_path / "audit"
    environment = sglang_audit.install(audit) | {
        "KVQ_PROFILE": "",
        "KVQ_PROFILE_DIR": str(tmp_path / "store"),
        "KVQ_RECENT_TOKENS": "4",
        "SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "100",  # Shorter prefixes meet absorbed Q.
        "TRITON_INTERPRET": "1",
    }
    flags = ["--dtype=float16", "--chunked-prefill-size=64"]
    with serving(model, tmp_path / "log", *flags, backend="fa3", **environment) as server:
        replies = decode(server, [TOKENS], key="secret") + reuse_rows(
            server, TOKENS * 2, 40, "secret"
        )
        status, counts = get(server, "status"), sglang_audit.counts(audit)
        sglang_audit.sabotage(audit)
        decode(server, [TOKENS[:20]], key="secret", new=2)
    assert counts["stale"] == 0 < min(counts["entries"], sglang_audit.counts(audit)["stale"])
    assert (status["mode"], status["warnings"]) == ("attention", [])
    for layer in status["layers"]:
        assert layer["steps"] == ["offset", "smoothing"]
        assert 0.5 < layer["live_error"]["drift"] < 2
    errors = errors_of(model, *replies)
    assert errors[0] < errors[1] / 4, errors
