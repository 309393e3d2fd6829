"""Commit 83e801c wrote this recording of a mock server. Never edit it."""

import json
import math
from pathlib import Path

import pytest
from fastapi import FastAPI

from kvq_plugin.evaluate.compare import recording
from support.commands import succeed

FILE = Path(__file__).with_name("recording_version_1.json")
STORED = json.loads(FILE.read_text(encoding="utf-8"))


def test_it_opens_whole():
    opened = recording.load(FILE).model_dump(mode="json", exclude_unset=True)
    assert opened == STORED


def test_it_gives_the_released_figures_beside_a_live_server(serve):
    app, cases = FastAPI(), STORED["workload"]["cases"]
    app.get("/v1/models")(lambda: {"data": [{"id": "example/model"}]})

    @app.post("/v1/completions")
    def complete(body: dict):
        """The recorded tokens, at 60% in place of 80%."""
        replies = zip(cases, STORED["replies"], strict=True)
        reply = next((reply for case, reply in replies if case["prompt"] == body["prompt"]), [])
        tokens = [position["token"] for position in reply]
        tops = [{token: math.log(0.6), "~": math.log(0.35)} for token in tokens]
        choice = {"logprobs": {"tokens": tokens, "top_logprobs": tops}}
        return {"choices": [choice], "usage": {"completion_tokens": body["max_tokens"]}}

    found = json.loads(succeed("compare", FILE, serve(app), "--json"))
    counts = {"format_version": 1, "requests": 4, "length": 384, "concurrency": 2, "tokens": 6}
    assert found.items() >= counts.items()
    for name in ("kl", "recall_kl"):
        assert found[name] == pytest.approx({"value": 0.103051, "noise": 0})
    assert found["agreement"] == {"value": 1, "noise": 0.5}
    assert found["candidate"]["recall"] == {"value": 1, "noise": 1}
    released = {
        "url": "http://127.0.0.1:35053",
        "model": "example/model",
        "setup": "kvq's mode is inactive",
        "replies": 4,
        "is_complete": True,
        "errors": {},
        "recall": {"value": 1, "noise": 1},
        "prompt_tokens_per_second": pytest.approx({"value": 12451.53, "noise": 865.1437}),
        "output_tokens_per_second": pytest.approx({"value": 125.8955, "noise": 18.06688}),
    }
    assert {name: found["baseline"][name] for name in released} == released
