"""kvq's attention beside each of SGLang's backends, and in each family of models, by default."""

import base64
import io
import json

import pytest
import torch

from support.commands import simulated_kl
from support.families import FAMILIES
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import decode, kl_along, kl_of

pytestmark = MARKS

KVQ4 = ("--kv-cache-dtype=kvq4", "--max-running-requests=32")
BACKENDS = {name: [f"--attention-backend={name}"] for name in ("fa3", "flashinfer", "triton")}
# On a Hopper, this one only decodes.
BACKENDS["trtllm_mha"] = [
    "--prefill-attention-backend=fa3",
    "--decode-attention-backend=trtllm_mha",
]
# SGLang reads MiMo's RoPE as its original release states it.
ONE_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}


def default_in(store):
    return {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(store)}


@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_at_8192_tokens(tmp_path, backend):
    default, flags = default_in(tmp_path), BACKENDS[backend]
    with serving(
        tmp_path,
        BASE_MODEL,
        stock=(STOCK, *flags),
        own=(default | {"KVQ_ATTENTION": "kvq"}, *flags),
        joined=(default | {"KVQ_ATTENTION": "joined"}, *flags),
        kvq4=(default, *KVQ4, *flags),
    ) as servers:
        kl = kl_along(BASE_MODEL, servers, tokens_of(BASE_MODEL, TEXT, 8128), 254)
        statuses = {name: status_of(servers[name]) for name in ("own", "joined", "kvq4")}
    print(f"KL of decoded tokens on {backend}:", json.dumps(kl))
    for name, status in statuses.items():
        served = {
            (one["attention_reason"], one["reason"], one["joined_from"]) for one in status["layers"]
        }
        assert (served, status["warnings"]) == ({(None, None, 1 if name == "joined" else None)}, [])
    # FlashInfer does not round Q, which halves stock's KL. 18 times less is then below bf16's.
    gains = (10, 8, 3) if backend == "flashinfer" else (18, 12, 4)
    for name, gain in zip(statuses, gains, strict=True):
        assert kl[name] < kl["stock"] / gain


def test_the_default_times_both_ways_and_serves(tmp_path):
    with serving(tmp_path, BASE_MODEL, ours=(default_in(tmp_path), *BACKENDS["fa3"])) as servers:
        kl = kl_along(BASE_MODEL, servers, tokens_of(BASE_MODEL, TEXT, 2032), 254)["ours"]
        status = status_of(servers["ours"])
    (reason,) = {layer["kernel_reason"] for layer in status["layers"]}
    print(f"KL {kl}; {reason}")
    assert "and the joined one" in reason
    assert (status["warnings"], kl < 0.003) == ([], True)


def prompt_with_an_image(server):
    """The log-probabilities of what follows the image, which rest on its tokens' keys."""
    from PIL import Image

    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 50).save(file := io.BytesIO(), "png")
    body = {"text": "A <boi> it is.", "image_data": base64.b64encode(file.getvalue()).decode()}
    body |= {"sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
    status, reply = server.request("/generate", body | {"token_ids_logprob": list(range(256))})
    assert status == 200, reply
    (row,) = json.loads(reply)["meta_info"]["output_token_ids_logprobs"]
    return torch.tensor([one[0] for one in row])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_served_in_every_layer_as_the_references_would(tmp_path, family):
    # SGLang gives only the multimodal Llama 4 its local chunks.
    model = FAMILIES[family](
        tmp_path / "model", **{"multimodal": True} if family == "llama4" else {}
    )
    has_images = family == "gemma3"
    flags = ["--dtype=bfloat16", "--chunked-prefill-size=256", "--max-total-tokens=65536"]
    flags += ["--attention-backend=triton"] if has_images else ["--skip-tokenizer-init"]
    flags += [f"--json-model-override-args={json.dumps(ONE_ROPE)}"] * (family == "mimo")
    tokens = tokens_of(model, TEXT, 960)
    with serving(
        tmp_path,
        model,
        bf16=(STOCK, *flags, "--kv-cache-dtype=auto"),
        fp8=(default_in(tmp_path / "fp8"), *flags),
        kvq4=(default_in(tmp_path / "kvq4"), *flags, *KVQ4),
    ) as servers:
        prompts = [tokens[:end] for end in range(60, 961, 60)]
        kl = {name: kl_of(model, decode(one, prompts)) for name, one in servers.items()}
        images = {name: prompt_with_an_image(one) for name, one in servers.items() if has_images}
        statuses = {name: status_of(servers[name]) for name in ("fp8", "kvq4")}
    simulated = {name: simulated_kl(model, tmp_path / name, TEXT[:1023]) for name in statuses}
    print(f"KL of decoded tokens, {family}: {kl}; of the references: {simulated}")
    for name, status in statuses.items():
        assert {one["attention_reason"] for one in status["layers"]} == {None}
        assert kl[name] < 1.5 * (kl["bf16"] + simulated[name]["profile"])
        if has_images:
            gap = (images[name] - images["bf16"]).abs().mean()
            print(f"Log-probabilities after an image differ by {gap}")
            assert gap < 0.1
