"""MLA in SGLang's real server, with the flag alone and its graphs, on a small trained model."""

import json
import shutil

import pytest

from support import sglang_audit, trained_mla
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import kl_along

pytestmark = MARKS

MTP = ["--speculative-algorithm=EAGLE", "--speculative-num-steps=2", "--speculative-eagle-topk=1"]
MTP += ["--speculative-num-draft-tokens=3"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return trained_mla.on_gpu(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("backend", ["fa3", "triton"])
def test_decoded_tokens_have_far_less_kl_than_stocks(tmp_path, model, backend):
    draft = trained_mla.add_mtp_layer(shutil.copytree(model, tmp_path / "mtp"))
    flags = [f"--attention-backend={backend}", "--chunked-prefill-size=256"]
    default = {"KVQ_PROFILE": "", "KVQ_PROFILE_DIR": str(tmp_path)}
    audited = default | sglang_audit.install(tmp_path / "audit")
    with serving(
        tmp_path,
        model,
        stock=(STOCK, *flags),
        own=(audited, *flags),
        drafting=(audited, *flags, *MTP, f"--speculative-draft-model-path={draft}"),
    ) as servers:
        kl = kl_along(model, servers, trained_mla.texts(model)[1][:4000], 250)
        statuses = {name: status_of(servers[name]) for name in ("own", "drafting")}
    print(f"KL of decoded tokens on {backend}:", json.dumps(kl))
    counts = sglang_audit.counts(tmp_path / "audit")
    assert counts["stale"] == 0 < min(counts["DECODE in a graph"], counts["TARGET_VERIFY"])
    for name, status in statuses.items():
        assert all(layer["attended_by_kvq"] and layer["steps"] for layer in status["layers"])
        assert (status["warnings"], kl[name] < kl["stock"] / 4) == ([], True)
