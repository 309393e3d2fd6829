"""An RL trainer's way with SGLang's real server, on the CPU: a dummy start, then new weights."""

import json

from support.commands import succeed
from support.models import least_text, save_model_with_key_offsets
from support.other_weights import fine_tuned_copy, other_keys_copy
from support.sglang_cpu import NEEDS_SGLANG, get, serving
from support.sglang_scoring import decode_after_a_cached_prefix, errors_of

pytestmark = NEEDS_SGLANG


def test_a_dummy_start_serves_only_the_weights_that_its_profile_suits(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model")
    text = least_text(tmp_path)
    succeed("calibrate", model, "--recipe=precise", "--text", text, "-o", tmp_path / "p")
    flags = ["--profile", tmp_path / "p", "--load-format=dummy", "--dtype=float16"]
    with serving(
        model,
        tmp_path / "log",
        *flags,
        "--admin-api-key=secret",
        backend="fa3",
        KVQ_RECENT_TOKENS="8",
    ) as server:

        def load(weights, **options):
            body = {"model_path": str(weights), "load_format": "auto", **options}
            _, reply = server.request("/update_weights_from_disk", body, key="secret")
            return json.loads(reply), get(server, "status")

        def assert_accurate(weights):
            errors = errors_of(weights, decode_after_a_cached_prefix(server, key="secret"))
            assert errors[0] < errors[1] / 3, errors

        assert "kvq's attention passed its self-test" in server.log.read_text()
        assert get(server, "status")["probe_distance"] is None
        reply, status = load(model)
        assert (reply["success"], status["probe_distance"] < 0.01) == (True, True)
        assert_accurate(model)

        # The probe finds room beside cached prefixes, and leaves them as they were.
        for token in range(6):
            body = {"input_ids": [token] * 400, "sampling_params": {"max_new_tokens": 1}}
            assert server.request("/generate", body, key="secret")[0] == 200
        assert_accurate(model)
        assert load(model, flush_cache=False)[1]["warnings"] == []
        assert_accurate(model)

        reply, status = load(fine_tuned_copy(model, tmp_path / "tuned"))
        assert (reply["success"], "It serves, but may" in status["warnings"][0]) == (True, True)

        reply, status = load(other_keys_copy(model, tmp_path / "other", size=300))
        assert (reply["success"], "more error than stock FP8" in reply["message"]) == (False, True)
        assert "Requests are refused" in status["warnings"][0]
        code, text = server.request("/generate", {"input_ids": [1, 2]}, key="secret")
        assert (code, b"more error than stock FP8" in text) == (500, True)

        assert load(model)[1]["warnings"] == []
        assert_accurate(model)


def test_the_default_fits_the_first_real_weights_and_follows_later_ones(tmp_path):
    model = save_model_with_key_offsets(tmp_path / "model", num_hidden_layers=2)
    flags = ["--load-format=dummy", "--dtype=float16", "--admin-api-key=secret"]
    unset = {
        "KVQ_RECENT_TOKENS": "8",
        "KVQ_PROFILE": "",
        "KVQ_PROFILE_DIR": str(tmp_path / "store"),
    }
    with serving(model, tmp_path / "log", *flags, backend="fa3", **unset) as server:

        def load(weights, **options):
            body = {"model_path": str(weights), "load_format": "auto", **options}
            _, reply = server.request("/update_weights_from_disk", body, key="secret")
            assert json.loads(reply)["success"]
            return refits()

        def refits():
            status = get(server, "status")
            return status["refits"], status["refit_waiting"]

        def assert_accurate(weights, gain=3):
            errors = errors_of(weights, decode_after_a_cached_prefix(server, key="secret"))
            assert errors[0] < errors[1] / gain, errors

        assert get(server, "status")["profile"]["recipe"]["name"] == "neutral"
        assert load(model, flush_cache=False) == (0, True)
        assert server.request("/flush_cache", {}, key="secret")[0] == 200
        assert refits() == (1, False)
        assert_accurate(model)
        assert load(model, flush_cache=False) == (1, False)

        # Where the profile does harm, the cached prefixes go.
        other = other_keys_copy(model, tmp_path / "other", size=300)
        assert load(other, flush_cache=False) == (2, False)
        # With every channel biased, one reply gains 2 to 5 times. The old profile would lose.
        assert_accurate(other, gain=1.5)
        assert get(server, "status")["warnings"] == []
        assert b"kvq_refits_total 2.0" in server.request("/v1/kvq/metrics", key="secret")[1]
    assert not (tmp_path / "store").exists()
