"""What commit 83e801c stored for `model`: a profile in the `auto` store, and a kvq4 page."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch

import kvq_plugin as kvq
from kvq_plugin.engines.live import store
from kvq_plugin.engines.live.checkpoint import Checkpoint
from kvq_plugin.fit.settings import Settings
from kvq_plugin.formats.kvq4 import split_pages
from kvq_plugin.profile.digest import digest
from kvq_plugin.shaping.op import write_shaped_kv
from kvq_plugin.shaping.tables import ShapingTables
from support.attention import assert_close
from support.tensors import assert_same_bytes, paged

HERE = Path(__file__).parent


def test_auto_finds_its_stored_profile_under_the_same_key(tmp_path, monkeypatch):
    name = str(HERE / "model")
    checkpoint = Checkpoint(
        name=name, revision=None, download_dir=None, tokenizer_name=name, tokenizer_revision=None,
        trust_remote_code=False, dtype=torch.bfloat16, quantization=None, load_format="auto",
    )  # fmt: skip
    model = SimpleNamespace(
        checkpoint=checkpoint,
        config=json.loads((HERE / "model/config.json").read_text()),
        context=1024,
        longest_run=1024,
        worker=SimpleNamespace(engine="vLLM"),
    )
    monkeypatch.setenv("KVQ_PROFILE_DIR", str(shutil.copytree(HERE / "store", tmp_path / "store")))
    _, profile = store.find(model, Settings(recipe="precise"))
    assert digest(profile) == json.loads((HERE / "83e801c.json").read_text())["auto_sha256"]


def test_a_kvq4_page_has_the_same_bytes_and_meaning():
    stored = safetensors.torch.load_file(HERE / "kvq4_layout_1.safetensors")
    profile = kvq.load_profile(HERE / "kvq4_version_3.safetensors")
    scales = (profile.scales_in_force(0).k_scale, profile.scales_in_force(0).v_scale)
    written = torch.zeros_like(stored["page"])
    *codes, steps = split_pages(written, 64)
    query = write_shaped_kv(
        stored["query"], stored["key"], stored["value"], paged(codes, scales, steps),
        torch.arange(16), ShapingTables.of(profile.shaping[0], "cpu"),
        query_dtype=torch.bfloat16, round_query=False,
    )  # fmt: skip
    assert_same_bytes(written, stored["page"])

    *codes, steps = split_pages(stored["page"], 64)
    table, length = torch.zeros(1, 1).int(), torch.tensor([16]).int()
    output = kvq.decode_attention(query[-1:], *codes, table, length, *scales, steps=steps)
    assert_close(output, stored["output"].double())
