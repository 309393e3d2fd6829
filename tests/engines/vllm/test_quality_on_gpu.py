"""`kvq bench --suite quality` from end to end, with a trained model."""

import json

from support.commands import run
from support.vllm_gpu import CHAT_MODEL, MARKS

pytestmark = MARKS
FLAGS = ["--gpu-memory-utilization=0.1", "--kv-cache-memory-bytes=1073741824", "--max-num-seqs=16"]


def test_every_cache_is_measured_or_explained(tmp_path, monkeypatch):
    monkeypatch.delenv("KVQ_PROFILE")
    monkeypatch.setenv("KVQ_PROFILE_DIR", str(tmp_path / "profiles"))
    flags = [*FLAGS, "--compilation-config", '{"cudagraph_capture_sizes": [1, 16]}']
    run("bench", "--suite=quality", CHAT_MODEL, "--length=4k", "-o", tmp_path, "--", *flags)
    saved = json.loads((tmp_path / "quality-4096.json").read_text())
    rows = {row["cache"]: row for row in saved["rows"]}
    # Not every card has nvfp4, and Hopper lacks it for this model's heads of 64.
    assert [one["failure"] for name, one in rows.items() if name != "nvfp4"] == [None] * 7
    assert rows["nvfp4"]["failure"] or rows["nvfp4"]["capacity"]

    kl = {name: one["kl_from_fp16"]["value"] for name, one in rows.items() if one["kl_from_fp16"]}
    assert 0 < kl["bf16"] < kl["fp8"] / 2
    assert kl["kvq-fp8"] < min(kl["fp8"], kl["fp8-calibrated"])
    assert kl["kvq4"] < kl["int4_per_token_head"]
    assert 0.3 < rows["bf16"]["recall"]["value"] < 0.95
    assert rows["kvq4"]["capacity"] > rows["fp8"]["capacity"] > 1.9 * rows["bf16"]["capacity"]
