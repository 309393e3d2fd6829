"""MLA in SGLang's real server, with the flag alone and its graphs, on a small trained model."""

import json
import shutil

import pytest

from support import sglang_audit, trained_mla
from support.models import editing
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import kl_along

pytestmark = MARKS

MTP = ["--speculative-algorithm=EAGLE", "--speculative-num-steps=2", "--speculative-eagle-topk=1"]
# SGLang gives an MTP layer experts, which the model's has no weights for.
MTP += ["--speculative-num-draft-tokens=3", "--speculative-draft-load-format=dummy"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained_mla.on_gpu(tmp_path_factory.mktemp("model"))


def mtp_flags(model, folder):
    draft = trained_mla.add_mtp_layer(shutil.copytree(model, folder))
    with editing(draft) as (_, config):
        config |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    return [*MTP, f"--speculative-draft-model-path={draft}"]


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "MTP"])
@pytest.mark.parametrize("backend", ["fa3", "triton"])
def test_decoded_tokens_have_far_less_kl_than_stocks(tmp_path, model, backend, drafts):
    flags = [f"--attention-backend={backend}", "--chunked-prefill-size=256"]
    drafting = mtp_flags(model, tmp_path / "mtp") if drafts else []
    default = {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path)}
    audited = default | sglang_audit.install(tmp_path / "audit")
    with serving(
        tmp_path, model, stock=(STOCK, *flags), ours=(audited, *flags, *drafting)
    ) as servers:
        kl = kl_along(model, servers, trained_mla.texts(model)[1][:4000], 250)
        status = status_of(servers["ours"])
    counts = sglang_audit.counts(tmp_path / "audit")
    print(f"KL of decoded tokens on {backend}:", json.dumps(kl), counts)
    assert counts["stale"] == 0 < counts["TARGET_VERIFY" if drafts else "DECODE in a graph"]
    assert all(layer["attended_by_kvq"] and layer["steps"] for layer in status["layers"])
    assert (status["warnings"], kl["ours"] < kl["stock"] / 4) == ([], True)
