"""`kvq check` without an engine. The engines' own tests have the rest."""

import json
from importlib.util import find_spec

import pytest

from kvq_plugin.engines.dry_run.cards import card_named
from kvq_plugin.engines.dry_run.outcome import Capacity, LayerOutcome, Outcome
from support.commands import refusal, run


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_it_cannot_tell_without_the_engine(engine, tmp_path):
    if find_spec(engine):
        pytest.skip("it is installed")
    result = run("check", "model", "--engine", engine)
    assert (result.exit_code, "kvq cannot tell" in result.stdout) == (4, True)
    (tmp_path / "c.yaml").touch()
    result = run(
        "check", "model", "--engine", engine, "--json", flag := f"--config={tmp_path}/c.yaml"
    )
    outcome = json.loads(result.stdout)
    assert f"pip install {engine}" in outcome["cannot_tell"]
    assert (outcome["refusal"], outcome["unread_flags"]) == (None, [flag])


def test_a_card_takes_a_memory_size():
    assert card_named(" A100:40GB") == card_named("a100")._replace(gibibytes=40)
    assert card_named("rtx5090").capability == (12, 0)


@pytest.mark.parametrize("gpu", ["x", "a100:", "a100:0", "a100:-1", "a100:1e9", "a100:40MB"])
def test_a_bad_card_is_refused(gpu):
    assert "--gpu must be one of h100" in refusal("check", "model", "--gpu", gpu)


def test_how_an_outcome_is_printed(monkeypatch):
    def layer(index, attention_reason=None):
        return LayerOutcome(
            index=index,
            backend="FLASH_ATTN",
            cache_format="float8_e4m3fn",
            written_by_kvq=True,
            reason=None,
            attended_by_kvq=attention_reason is None,
            attention_reason=attention_reason,
            has_profile_scales=False,
            is_shaped=False,
            notes=[],
        )

    outcome = Outcome(
        engine="vLLM",
        cache="fp8",
        layers=[layer(0), layer(1), layer(2, "why"), layer(3), layer(None, "why")],
        capacity=Capacity(tokens=4000, is_estimate=True, bytes_per_token=64),
    )
    monkeypatch.setattr("kvq_plugin.engines.dry_run.run.dry_run", lambda *_: outcome)
    lines = [" ".join(line.split()) for line in run("check", "model").stdout.splitlines()]
    assert "0-1, 3 FLASH_ATTN kvq kvq none" in lines
    assert lines[-3:] == [
        "With --kv-cache-dtype fp8 on H100, vLLM would start.",
        "Layers 2, draft: the engine's attention: why.",
        "At most 4,000 tokens fit, at 64 bytes each on a GPU.",
    ]
    outcome = Outcome(engine="vLLM", refusal="why")
    result = run("check", "model")
    assert (result.exit_code, result.stdout) == (1, "On H100, vLLM would refuse to start: why\n")
