"""`kvq compare`'s arithmetic and its failures. The engines' tests run it on real servers."""

import asyncio
import json
import math
import os
import signal

import httpx
import pytest
from fastapi import FastAPI, Request, Response

from kvq_plugin.evaluate.compare import recording
from kvq_plugin.evaluate.compare.figures import compare, kl_divergence
from kvq_plugin.evaluate.compare.recording import Case, Position, Recording, Workload
from support.commands import refusal, run, succeed

SMALL = ["--prompts=4", "--length=512", "--new-tokens=4", "--rounds=2", "--concurrency=1"]
MARKUP = "<img src=x>"


def position(**shares):
    log_probs = [(token, math.log(share)) for token, share in shares.items()]
    return Position(token=max(shares, key=shares.get), log_probs=log_probs)


def recorded(replies, code=None, rates=()):
    cases = [Case(prompt=[1], new_tokens=4, code=code)] * len(replies)
    workload = Workload(cases=cases, length=1, new_tokens=4, concurrency=1, rounds=0)
    fields = {"url": "", "model": "", "setup": None, "output_rates": rates}
    return Recording(workload=workload, replies=replies, **fields)


def test_kl_counts_the_tokens_that_only_one_side_lists_as_one():
    found = kl_divergence(position(a=0.5, b=0.25, c=0.1), position(a=0.25, b=0.25, d=0.2))
    assert found == pytest.approx(0.5 * math.log(2) + 0.25 * math.log(0.5))
    assert kl_divergence(position(a=1), position(a=1)) == 0


def test_only_decoded_tokens_after_the_same_text_count():
    a, also_a, b = position(a=0.8, b=0.2), position(a=0.6, b=0.4), position(a=0.2, b=0.8)
    baseline = recorded([[a] * 4] * 4, rates=[9, 11])
    found = compare(baseline, recorded([[also_a, a, b, b], [b, a, a, a], [a] * 4, None]))
    assert (found.tokens, found.agreement.value) == (5, 0.8)
    assert found.kl.value == pytest.approx(0.6 * math.log(4) / 5)
    # The two prompts lie 0.6 disagreements above and below their share.
    assert found.agreement.noise == pytest.approx(2 * math.sqrt(2 * 2 * 0.6**2) / 5)
    assert found.baseline.output_tokens_per_second.model_dump() == {"value": 10, "noise": 2}
    assert (found.candidate.replies, found.candidate.is_complete) == (3, False)


def test_a_code_counts_only_if_it_is_copied_whole():
    right, wrong = ([position(**{token: 1}) for token in (":", " 1", end)] for end in "23")
    found = compare(recorded([right] * 4, "12"), recorded([right] * 3 + [wrong], "12"))
    assert found.baseline.recall.model_dump() == {"value": 1, "noise": 0.75}
    assert found.candidate.recall.value == 0.75


@pytest.fixture
def server(serve, tiny_model):
    """Its tokens have a fixed distribution. `fault` may answer a numbered request instead."""

    def start(share=0.8, fault=None, key=None):
        app, asked = FastAPI(), []

        @app.get("/v1/models")
        def models(request: Request):
            if key and request.headers.get("authorization") != f"Bearer {key}":
                return Response(request.headers.get("authorization"), 401)
            return {"data": [{"id": MARKUP, "root": str(tiny_model), "max_model_len": 1024}]}

        @app.post("/v1/completions")
        async def complete(request: Request):
            asked.append(count := (await request.json())["max_tokens"])
            if fault and (reply := await fault(len(asked))):
                return reply
            top = {"a": math.log(share), "b": math.log(1 - share)}
            log_probs = {"tokens": ["a"] * count, "top_logprobs": [top] * count}
            return {"choices": [{"logprobs": log_probs}], "usage": {"completion_tokens": count}}

        return serve(app)

    return start


def test_a_recording_compares_as_its_server_would(server, tmp_path):
    baseline, candidate = server(key="first"), server(0.6, key="second")
    keys, file, page = (
        ["--baseline-key=first", "--candidate-key=second"],
        tmp_path / "r",
        tmp_path / "p",
    )
    live = json.loads(succeed("compare", f"{baseline}/v1", candidate, *SMALL, *keys, "--json"))
    succeed("compare", baseline, "--record", file, *SMALL, *keys)
    later = json.loads(succeed("compare", file, candidate, *keys, "--json", "--report", page))
    assert live["kl"] == later["kl"]
    assert live["kl"]["value"] == pytest.approx(0.8 * math.log(4 / 3) + 0.2 * math.log(0.5))
    assert (live["requests"], live["tokens"]) == (8, 12)
    assert later["candidate"]["output_tokens_per_second"]["noise"] > 0
    assert "first" not in file.read_text()
    assert (MARKUP in page.read_text(), "0.09152 ± " in page.read_text()) == (False, True)
    assert "leave out --prompts" in refusal("compare", file, candidate, "--prompts=1")
    assert "an input too" in refusal("compare", file, candidate, "--record", file)
    line = refusal("compare", file, candidate, "--candidate-key=wrong")
    assert line.endswith("HTTP 401 Bearer <key>; check --candidate-key")


def test_failures_are_reported_beside_all_that_came(server):
    async def fault(number):
        if number == 2:
            await asyncio.sleep(1.5)
        return {3: Response("\x1b[2Jfull", 500), 5: Response("<html>"), 6: {"choices": []}}.get(
            number
        )

    result = run("compare", server(), server(0.6, fault), *SMALL, "--timeout=1")
    assert result.exit_code == 1
    for text in (
        "0.09152",
        "4 of 8 replies",
        "no reply within 1 s",
        "HTTP 500 [2Jfull",
        "not JSON",
    ):
        assert text in result.stdout


def test_a_dead_server_is_given_up_and_replaces_no_recording(server, tmp_path):
    async def fault(number):
        return Response("gone", 503) if number > 2 else None

    (tmp_path / "r.json").write_text("old")
    result = run("compare", server(fault=fault), "--record", tmp_path / "r.json", *SMALL)
    assert (result.exit_code, "8 requests failed: HTTP 503 gone" in result.stderr) == (1, True)
    assert (tmp_path / "r.json").read_text() == "old"
    assert sum(map(bool, recording.load(tmp_path / "r.partial-1.json").replies)) == 2


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda one: one.name)
def number(request):
    """A signal as a terminal's job gets it. Background jobs and nohup ignore some."""
    usual = signal.default_int_handler if request.param == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(request.param, usual)
    yield request.param
    signal.signal(request.param, inherited)


def signal_while_sending(monkeypatch, number, nth):
    send, sent = httpx.AsyncClient.send, []

    async def signalling(client, request, **options):
        if request.method == "POST":
            sent.append(request)
            if len(sent) == nth:
                signal.raise_signal(number)
        return await send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", signalling)


def test_an_interrupt_inside_a_request_keeps_what_has_come(server, tmp_path, monkeypatch, number):
    signal_while_sending(monkeypatch, number, nth=8 + 4)
    result = run("compare", server(), server(), "--record", tmp_path / "r", *SMALL)
    assert (result.exit_code, "3 of 8 replies" in result.stdout) == (1, True)
    assert sum(map(bool, recording.load(tmp_path / "r").replies)) == 3


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["ignored", "handled"])
def test_a_claimed_signal_is_left_alone(server, monkeypatch, number, handler):
    signal.signal(number, handler)
    signal_while_sending(monkeypatch, number, nth=2)
    assert run("compare", server(), server(), *SMALL).exit_code == 0
    assert signal.getsignal(number) == handler


def test_an_interrupt_keeps_what_has_come(server, tmp_path, number):
    async def fault(request):
        if request == 4:
            os.kill(os.getpid(), number)
            await asyncio.sleep(0.3)

    result = run("compare", server(), server(fault=fault), "--record", tmp_path / "r", *SMALL)
    assert (result.exit_code, "3 of 8 replies" in result.stdout) == (1, True)
    assert sum(map(bool, recording.load(tmp_path / "r").replies)) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"format": None}, "is not a recording"),
        ({"replies": []}, "as many replies as cases"),
        ({"output_rates": [0]}, "output_rates.0"),
    ],
)
def test_a_bad_recording_is_refused(tmp_path, change, cause):
    (tmp_path / "r").write_text(json.dumps(recorded([None]).model_dump() | change))
    assert cause in refusal("compare", tmp_path / "r", tmp_path / "r")


def test_a_recording_reads_the_same_however_it_was_saved(tmp_path):
    original = recorded([[position(A=0.5, a=0.4)]])
    text = original.model_dump_json(indent=1).replace('"replies"', '"Replies"')
    (tmp_path / "r").write_text(f"\n{text}\n", encoding="utf-16", newline="\r\n")
    assert recording.load(tmp_path / "r") == original
