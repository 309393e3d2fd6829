"""`kvq calibrate --engine vllm`, `--profile auto`, the probe and draft profiles, in real vLLM."""

import json
import subprocess

import pytest

import kvq_plugin as kvq
from support import architectures
from support.commands import KVQ, succeed, verified_kl
from support.models import save_model_with_key_offsets
from support.other_weights import reordered_copy
from support.scoring import BASE_MODEL, TEXT, exact_log_probs, kl_from, tokens_of
from support.servers import running
from support.vllm_gpu import CHAT_MODEL, FLAGS, MARKS, STOCK, run_all

pytestmark = MARKS

# These need no compiler, which would take minutes.
KERNELS = {"moe_backend": "triton", "gdn_prefill_backend": "triton"}
SERVER = [
    '--compilation-config={"cudagraph_capture_sizes": [4]}',
    f"--kv-cache-memory-bytes={2**28}",
]


def fit(model, path, *flags, recipe="precise"):
    command = [*KVQ, "calibrate", model, "--engine=vllm", f"--recipe={recipe}", "-o", path]
    run = subprocess.run([*command, "--", *FLAGS, *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return kvq.load_profile(path)


def served_kl(folder, model, source, *, auto=False, others=None, **options):
    """Of decoded tokens against `source` in fp32, once `model` is fitted, and kvq's log."""
    options |= KERNELS
    flags = [
        f"--{name}".replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    if not auto:
        fit(model, folder / "p", *flags)
    tokens = tokens_of(source, TEXT, 1023)
    arguments = {
        "model": str(model),
        "max_num_seqs": 16,
        "kv_cache_memory_bytes": 2**29,
        "score": [tokens, 64],
        **options,
    }
    ours = {"KVQ_PROFILE": "auto" if auto else str(folder / "p"), "KVQ_PROFILE_DIR": str(folder)}
    runs = run_all(folder, arguments, stock=(STOCK, {}), ours=(ours, {}), **others or {})
    exact = exact_log_probs(source, tokens)
    kl = {name: kl_from(exact, run) for name, run in runs.items()}
    print(f"KL of decoded tokens, {folder.name}:", json.dumps(kl))
    return kl, runs["ours"]["log"]


def test_smollm2_is_fitted_as_well_as_by_transformers(tmp_path):
    fit(BASE_MODEL, tmp_path / "engine", "--max-model-len=8192")
    succeed("calibrate", BASE_MODEL, "--recipe=precise", "-o", tmp_path / "transformers")
    for attention in ("kvq", "stock"):
        flags = ["--length=2048", "--tokens=8192", f"--attention={attention}"]
        theirs, ours = (
            verified_kl(BASE_MODEL, tmp_path / name, *flags) for name in ("transformers", "engine")
        )
        print(f"KL with transformers' fit {theirs}, and with vLLM's {ours}")
        assert ours["profile"] < min(1.3 * theirs["profile"], ours["stock"] / 3)


@pytest.mark.parametrize("name", ["llama4_moe", "qwen3_vl", "qwen3_5"])
def test_a_multimodal_model_is_fitted_and_served(tmp_path, name):
    model = getattr(architectures, f"save_{name}")(tmp_path / "model")
    # Stock vLLM 0.36 cannot start Llama 4 on FLASH_ATTN with an FP8 cache.
    backend = {"attention_backend": "TRITON_ATTN"} if name == "llama4_moe" else {}
    kl, log = served_kl(tmp_path, model, model, language_model_only=True, **backend)
    assert "it matches the profile" in log
    assert kl["ours"] < kl["stock"] / 3
    # The profile has transformers' order of channels, and the hybrid's state reached its layers.
    simulated = verified_kl(model, tmp_path / "p", "--attention=stock")
    assert simulated["profile"] < simulated["stock"] / 3


def test_a_model_whose_images_need_a_mask_is_fitted_and_served(tmp_path):
    model = architectures.save_gemma3(tmp_path / "model")
    bf16 = {"bf16": (STOCK, {"kv_cache_dtype": "auto", "attention_backend": "TRITON_ATTN"})}
    kl, log = served_kl(tmp_path, model, model, others=bf16, mm_encoder_attn_backend="TORCH_SDPA")
    assert "3 of 3 layers (TRITON_FLASH_ATTN" in log
    assert "it matches the profile" in log
    # Gemma's tied embeddings have the large constant channel, so bf16 alone costs much here.
    assert kl["stock"] > 1.5 * kl["bf16"]
    assert kl["ours"] - kl["bf16"] < (kl["stock"] - kl["bf16"]) / 3


@pytest.mark.parametrize(
    ("name", "method"), [("modelopt_fp8", "modelopt"), ("int4", "compressed-tensors")]
)
def test_quantised_weights_are_fitted_and_served(tmp_path, name, method):
    model = getattr(architectures, f"save_{name}")(tmp_path / "model", tmp_path / "source")
    kl, log = served_kl(tmp_path, model, tmp_path / "source")
    assert f"quantization={method}" in log
    assert kl["ours"] < kl["stock"] / 3


@pytest.mark.parametrize("backend", ["FLASHMLA", "TRITON_MLA"])
def test_a_latent_gets_a_scale(tmp_path, backend):
    model, auto = architectures.save_deepseek(tmp_path / "model"), backend == "FLASHMLA"
    kl, log = served_kl(tmp_path, model, model, auto=auto, attention_backend=backend)
    assert ("kvq fits the precise recipe" if auto else "it matches the profile") in log
    assert kl["ours"] < kl["stock"] / 3


def status_of(model, log, *flags, **environment):
    """Once the server has answered a prompt, and its answer."""
    with running([*KVQ, "serve", model, *FLAGS, *SERVER, *flags], log, environment) as server:
        server.wait_until_ready()
        prompt = "The capital of France is Paris. The capital of Italy is"
        body = {"prompt": prompt, "max_tokens": 48, "temperature": 0, "ignore_eos": True}
        text = json.loads(server.request("/v1/completions", body)[1])["choices"][0]["text"]
        metrics = server.request("/metrics")[1].decode()
        return json.loads(server.request("/v1/kvq/status")[1]), text, metrics


def test_auto_fits_once_for_each_set_of_weights(tmp_path):
    store, log = {"KVQ_PROFILE_DIR": str(tmp_path / "store")}, tmp_path / "log"
    first, text, _ = status_of(BASE_MODEL, log, "--profile=auto", **store)
    assert "kvq fits the precise recipe" in log.read_text()
    assert (text.split()[0], first["warnings"]) == ("Rome.", [])
    assert all(layer["steps"] and layer["attended_by_kvq"] for layer in first["layers"])
    second, text, _ = status_of(BASE_MODEL, log, KVQ_PROFILE="auto", **store)
    assert "kvq reuses the profile" in log.read_text()
    assert (text.split()[0], second["profile"]) == ("Rome.", first["profile"])


def test_a_fine_tune_gives_a_warning_and_a_draft_has_its_own_profile(tmp_path):
    succeed("calibrate", BASE_MODEL, "--recipe=precise", "-o", tmp_path / "p")
    draft = {"method": "draft_model", "model": BASE_MODEL, "num_speculative_tokens": 3}
    flags = ["--profile", tmp_path / "p", "--draft-profile", tmp_path / "p"]
    flags += [f"--speculative-config={json.dumps(draft)}"]
    status, text, metrics = status_of(CHAT_MODEL, tmp_path / "log", *flags)
    (warning,) = status["warnings"]
    print("Distance of the chat model from the base model:", status["probe_distance"])
    assert ("fitted to other weights" in warning, text.split()[0]) == (True, "Rome.")
    assert [bool(one["steps"]) for one in status["layers"] if one["index"] is None] == [True] * 30
    drafted, accepted = (
        float(line.split()[-1])
        for kind in ("draft", "accepted")
        for line in metrics.splitlines()
        if line.startswith(f"vllm:spec_decode_num_{kind}_tokens_total")
    )
    print(f"{accepted} of {drafted} draft tokens were accepted")
    assert accepted > drafted / 3


def test_another_order_of_channels_stops_it(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model", eos_token_id=0)
    succeed("calibrate", model, "--recipe=precise", "-o", tmp_path / "p")
    with pytest.raises(RuntimeError):
        status_of(
            reordered_copy(model, tmp_path / "new"), tmp_path / "log", "--profile", tmp_path / "p"
        )
    assert "channels in another order" in (tmp_path / "log").read_text()
