"""Models that SGLang builds or spells in another way than transformers, in its real server."""

from support.commands import succeed
from support.models import editing, save_gemma4, save_model
from support.reordered_models import (
    in_mistrals_own_format,
    save_llama4,
    save_mistral,
)
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import decode_after_a_cached_prefix, errors_of

pytestmark = NEEDS_SGLANG


def layers_of_an_accurate_server(folder, fitted, served, *flags):
    succeed("calibrate", fitted, "--recipe=precise", "-o", folder / "p")
    flags = ["--profile", folder / "p", "--dtype=float16", "--skip-tokenizer-init", *flags]
    with serving(served, folder / "log", *flags) as server:
        reply = decode_after_a_cached_prefix(server, key="secret")
        status = get(server, "status")
    errors = errors_of(fitted, reply)
    assert errors[0] < errors[1] / 3, errors
    assert status["probe_distance"] < 0.01
    assert all(layer["steps"] for layer in status["layers"])
    return status["layers"]


def test_the_transformers_backend(tmp_path):
    model = save_mistral(tmp_path / "model")
    layers_of_an_accurate_server(tmp_path, model, model, "--model-impl=transformers")


def test_mistrals_own_format(tmp_path):
    model = save_mistral(tmp_path / "model")
    served = in_mistrals_own_format(model, tmp_path / "served")
    for layer in layers_of_an_accurate_server(tmp_path, model, served):
        assert "permuted to the engine's channel order" in " ".join(layer["notes"])


def test_llama_4(tmp_path):
    model = save_llama4(tmp_path / "model", multimodal=True)
    for layer in layers_of_an_accurate_server(tmp_path, model, model):
        assert "permuted to the engine's channel order" in " ".join(layer["notes"])


def test_olmo_3(tmp_path):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = save_model(tmp_path / "model", "olmo3", layer_types=kinds, sliding_window=64)
    with editing(model) as (_, config):  # as it is published
        del config["rope_parameters"]
        yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
        config |= {"rope_theta": 5e5, "rope_scaling": yarn}
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    with serving(model, tmp_path / "log", "--profile", tmp_path / "p") as server:
        assert all(layer["steps"] for layer in get(server, "status")["layers"])


def test_gemma_4s_shared_caches_and_uneven_heads_on_two_ranks(tmp_path):
    heads = {"num_key_value_heads": 4, "num_global_key_value_heads": 2}
    model = save_gemma4(tmp_path / "model", num_kv_shared_layers=2, sliding_window=512, **heads)
    with editing(model) as (weights, _):  # The same model, whose keys underflow without a scale.
        for name, weight in weights.items():
            weight *= {"q_norm": 2**9, "k_norm": 2**-9}.get(name.split(".")[-2], 1)
    succeed("calibrate", model, "-o", tmp_path / "p")
    flags = ["--profile", tmp_path / "p", "--tp=2", "--dtype=float16"]
    with serving(model, tmp_path / "log", *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1") as server:
        reply = decode_after_a_cached_prefix(server, key="secret")
        layers = get(server, "scales")["layers"]
    assert [len(layer["v"]) for layer in layers] == [4, 2, 4, 2]
    assert [layer["shares_with"] for layer in layers[2:]] == [one["name"] for one in layers[:2]]
    assert all(head["scale"] < 0.1 for layer in layers for head in layer["v"])
    errors = errors_of(model, reply)
    assert errors[0] < errors[1] / 3, errors
