"""A kvq4 cache in real SGLang, with its CUDA graphs. Every figure is of decoded tokens."""

import json

from support.commands import succeed
from support.scoring import BASE_MODEL, TEXT, tokens_of
from support.sglang_gpu import MARKS, STOCK, serving, status_of
from support.sglang_scoring import kl_along

pytestmark = MARKS


def test_smollm2_at_8192_tokens_with_and_without_a_draft(tmp_path):
    succeed("calibrate", BASE_MODEL, "--cache=kvq4", "-o", tmp_path / "p")
    ours = ({}, "--profile", tmp_path / "p", "--max-running-requests=32")
    draft = ["--speculative-algorithm=STANDALONE", f"--speculative-draft-model-path={BASE_MODEL}"]
    draft += ["--speculative-num-steps=3", "--speculative-num-draft-tokens=4"]
    draft += ["--speculative-eagle-topk=1", "--attention-backend=fa3"]
    with serving(
        tmp_path, BASE_MODEL, stock=(STOCK,), ours=ours, drafted=(*ours, *draft)
    ) as servers:
        kl = kl_along(BASE_MODEL, servers, tokens_of(BASE_MODEL, TEXT, 8128), 254)
        statuses = [status_of(servers[name]) for name in ("ours", "drafted")]
    print("KL of decoded tokens:", json.dumps(kl))
    assert max(kl["ours"], kl["drafted"]) < kl["stock"] / 3
    for status in statuses:
        assert (status["mode"], status["warnings"]) == ("kvq4", [])
        assert status["recent_window"]["share"] == 1
