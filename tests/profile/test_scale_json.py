import json
from pathlib import Path

import pytest

import kvq_plugin as kvq
from kvq_plugin.profile.native import save_profile
from support.commands import refusal, succeed
from support.models import make_profile

SAMPLES = Path(__file__).parents[3] / "shared" / "scale-files"


def document(ranks=None, dtype="float8_e4m3fn", **options):
    ranks = ranks or {"0": {"0": 0.02, "1": 3}}
    cache = {"dtype": dtype, "scaling_factor": ranks}
    return json.dumps({"model_type": "llama", "kv_cache": cache}, indent=2, **options)


def scales_in(tmp_path, contents):
    path = tmp_path / "scales.json"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    layers = kvq.load_profile(path).layers
    assert all(layer.k_scale == layer.v_scale for layer in layers.values())
    return [layer.k_scale.item() for layer in layers.values()]


@pytest.mark.parametrize(
    "contents",
    [
        document(),
        document(sort_keys=True),
        document().upper(),
        "\n\n" + document().replace("\n", "\r\n\r\n"),
        *(document().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        document({"Rank0": {"1": "3", " 0 ": 2e-2}}),
        document({"0": {"0": 0.02, "1": 1}, "1": {"0": 0.01, "1": 3}}),
        document({"0": {"0": 0.04, "1": 6}}, dtype="float8_e4m3fnuz"),
    ],
    ids=range(11),
)
def test_reads_the_same_however_it_was_saved(tmp_path, contents):
    assert scales_in(tmp_path, contents) == pytest.approx([0.02, 3])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        *(
            (document({"0": {"0": 1, "1": bad}}), "layer 1")
            for bad in (0, -1, float("nan"), 1e99, 1e-99, True, None, "x", [1])
        ),
        (document({"0": {"0": 1, "2": 1}}), "has no scales for layer 1"),
        (document({"0": {"0": 1, "1": 1}, "1": {"0": 1}}), "has no scales for layer 1"),
        (document({"0": {"0": 1, "00": 2}}), "lists layer 0 twice"),
        (document({"0": {"99999999": 1}}), "not a layer number"),
        (document({"0": {}}), "holds no KV cache scales"),
        (document().replace('"1"', '"0"'), "two different values"),
        (document(dtype="int8"), "are for 'int8'"),
        (document()[:-9], "is not valid JSON"),
        ("[]", "the top level"),
        ("{}", "kv_cache: field required"),
        ("", "is empty"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        ("[" * 2**20, "limit of 32 levels"),
        ('"' + '\\"' * 2**20, "not valid JSON"),
        (" " * (2**22 + 1), "limit of 4 MiB"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, contents, cause):
    with pytest.raises(ValueError, match=rf"^\S+scales.json: .*{cause}"):
        scales_in(tmp_path, contents)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the public sample files are not here")
def test_public_files():
    paths = sorted(SAMPLES.glob("*.json"))
    assert len(paths) >= 4
    for path in paths:
        (expected,) = json.loads(path.read_text())["kv_cache"]["scaling_factor"].values()
        layers = kvq.load_profile(path).layers
        assert {str(i): layer.v_scale.item() for i, layer in layers.items()} == pytest.approx(
            expected
        )


def test_export_covers_every_rank_and_layer(tmp_path):
    profile = make_profile()
    del profile.layers[1]
    save_profile(profile, tmp_path / "p")
    succeed("export", tmp_path / "p", "--to", "sglang-json", "--tp", 2, "-o", tmp_path / "s.json")
    ranks = json.loads((tmp_path / "s.json").read_text())["kv_cache"]["scaling_factor"]
    assert ranks == {rank: {"0": 0.140625, "1": 1, "2": 0.390625} for rank in "01"}
    assert "overwritten" in refusal(
        "export", tmp_path / "p", "--to", "sglang-json", "-o", tmp_path / "p"
    )
