"""`kvq compare`'s verdicts, files and failures. The engines' tests run it on real servers."""

import asyncio
import errno
import gzip
import html
import json
import math
import os
import shutil
import signal
import subprocess
import time
import tracemalloc
import urllib.parse
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.compare import connection, recording
from kvq_plugin.evaluate.compare.recording import Case, Position, Recording, Workload
from support.commands import KVQ, refusal, run, succeed

SMALL = ["--prompts=4", "--length=512", "--new-tokens=4", "--rounds=2", "--concurrency=1"]
UNTIMED = [*SMALL, "--rounds=0"]
SURE = {"a": math.log(0.8), "b": math.log(0.2)}
MARKUP = "<img src=x>"


def recorded(reply):
    cases = [Case(prompt=[1], new_tokens=4)]
    workload = Workload(cases=cases, length=1, new_tokens=4, concurrency=1, rounds=0)
    return Recording(workload=workload, replies=[reply], url="", model="", setup=None)


def completion(tops, count):
    log_probs = {"tokens": [next(iter(top or "a")) for top in tops], "top_logprobs": tops}
    reply = {"choices": [{"logprobs": log_probs}], "usage": {"completion_tokens": count}}
    return Response(json.dumps(reply))


@pytest.fixture
def server(serve, tiny_model):
    """Its tokens have a fixed distribution. `fault` may answer a numbered request instead, and
    `reply` every request for a number of tokens."""

    def start(share=0.8, fault=None, key=None, reply=None, status=None):
        app, asked = FastAPI(), []

        @app.get("/v1/models")
        def models(request: Request):
            if key and request.headers.get("authorization") != f"Bearer {key}":
                return Response(request.headers.get("authorization"), 401)
            return {"data": [{"id": MARKUP, "root": str(tiny_model), "max_model_len": 1024}]}

        app.get("/v1/kvq/status")(lambda: status)

        @app.post("/v1/completions")
        async def complete(request: Request):
            asked.append(count := (await request.json())["max_tokens"])
            if fault and (instead := await fault(len(asked))):
                return instead
            top = {"a": math.log(share), "b": math.log(1 - share)}
            return reply(count) if reply else completion([top] * count, count)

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
        ({"format_version": 3}, "format version 3"),
        ({"format": None}, "is not a recording"),
        ({"replies": []}, "as many replies as cases"),
        ({"output_rates": [0]}, "output_rates.0"),
        ({"output_rates": [1, 1.7e308]}, "output_rates.1"),
    ],
)
def test_a_bad_recording_is_refused(tmp_path, change, cause):
    (tmp_path / "r").write_text(json.dumps(recorded(None).model_dump() | change))
    assert cause in refusal("compare", tmp_path / "r", tmp_path / "r")


def test_a_recording_reads_the_same_however_it_was_saved(tmp_path):
    original = recorded([Position(token="A", log_probs=[("A", -0.7), ("a", -0.9)])])
    text = original.model_dump_json(indent=1).replace('"replies"', '"Replies"')
    (tmp_path / "r").write_text(f"\n{text}\n", encoding="utf-16", newline="\r\n")
    assert recording.load(tmp_path / "r") == original


def compared(*arguments):
    result = run("compare", *arguments, *UNTIMED, "--json")
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("share", "flags", "verdict", "status"),
    [
        (0.8, [], "close", 0),
        (0.8, ["--max-kl=0"], "close", 0),
        (0.6, [], "degraded", 0),
        (0.6, ["--max-kl=0.09"], "bad", 1),
        (0.3, [], "bad", 1),
        (0.3, ["--max-kl=0.6"], "degraded", 0),
    ],
)
def test_the_verdict_sets_the_exit_status(server, tmp_path, share, flags, verdict, status):
    page = tmp_path / "page"
    result = run("compare", server(), server(share), *UNTIMED, *flags, "--report", page)
    assert result.exit_code == status
    assert f"Verdict: {verdict}." in result.stdout
    assert f"Verdict: {verdict}." in page.read_text()


@pytest.mark.parametrize("limit", ["-1", "nan", "inf"])
def test_a_limit_that_is_no_kl_is_refused(limit):
    assert "--max-kl must be" in refusal("compare", "a", "b", f"--max-kl={limit}")


def test_a_limit_needs_a_candidate(server, tmp_path):
    assert "name a candidate" in refusal(
        "compare", server(), "--record", tmp_path / "r", "--max-kl=1"
    )


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda count: completion([SURE], count), "for only 1 of its 4 tokens"),
        (lambda count: completion([], count), "for only 0 of its 4 tokens"),
        (lambda count: completion([SURE, *[None] * (count - 1)], count), "are missing"),
        (lambda count: completion([{"a": math.nan}] * count, count), "not finite"),
        (lambda count: completion([{"a": 17.5, "b": 12}] * count, count), "are they logits?"),
        (lambda count: completion([{"a": -1.7e308}] * count, count), "out of range"),
        (lambda _: completion([SURE], 1), "ends at its first token"),
        (lambda _: completion([SURE] * 2, 2), "8 replies have log-probabilities for too few"),
    ],
)
def test_tokens_without_scores_give_their_cause_and_no_verdict(server, reply, cause):
    result = run("compare", server(), server(reply=reply), *UNTIMED)
    assert (result.exit_code, "Verdict: unknown." in result.stdout) == (1, True)
    assert cause in result.stdout


def test_a_recording_that_scores_only_first_tokens_measures_nothing(tmp_path):
    first = Position(token="a", log_probs=[("a", 0)])
    file = recording.save(recorded([first]), tmp_path / "r")
    result = run("compare", file, file)
    assert (result.exit_code, "for too few tokens" in result.stdout) == (1, True)


def test_a_huge_log_probability_counts_as_impossible(server):
    candidate = server(reply=lambda count: completion([{"a": 0, "b": -1.7e308}] * count, count))
    status, found = compared(server(), candidate)
    assert (status, found["verdict"]) == (1, "bad")
    assert found["kl"]["value"] == pytest.approx(0.8 * math.log(0.8) + 0.2 * (math.log(0.2) + 100))


def test_half_a_surrogate_pair_is_recorded_and_reported(server, tmp_path):
    top, status = SURE | {"\ud83d": -20}, Response(r'{"mode": "\ud83d", "profile": null}')
    url = server(reply=lambda count: completion([top] * count, count), status=status)
    outputs = ["--record", tmp_path / "r", "--report", tmp_path / "page"]
    assert compared(url, url, *outputs)[1]["verdict"] == "close"
    assert recording.load(tmp_path / "r").is_complete


def test_a_recording_is_for_its_owner_alone(server, tmp_path):
    (file := tmp_path / "r").touch()
    file.chmod(0o644)
    succeed("compare", server(), "--record", file, *UNTIMED)
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("failing", "kept"), [(0, "r"), (1, "page")])
def test_a_full_disk_loses_neither_the_figures_nor_the_other_file(
    server, tmp_path, monkeypatch, failing, kept
):
    outcomes = [None, None]
    outcomes[failing] = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=outcomes))
    outputs = ["--record", tmp_path / "r", "--report", tmp_path / "page"]
    result = run("compare", server(), server(0.6), *UNTIMED, *outputs)
    assert (result.exit_code, "0.09152" in result.stdout) == (2, True)
    assert result.stderr.endswith("No space left on device\n")
    assert [path.name for path in tmp_path.iterdir()] == [kept]


KEY = 'Zq7x"Vw/3k+Jm\\9p'


@pytest.mark.parametrize(
    "echo", [KEY, json.dumps(KEY), html.escape(KEY), urllib.parse.quote(KEY), f"{KEY[:6]}..."]
)
def test_an_echoed_key_is_shown_nowhere_and_an_echoed_prompt_is_not_in_the_page(
    server, tmp_path, echo
):
    async def fault(number):
        return number == 1 and Response(f"refused {echo}: [71, 72, 73, 74] my diagnosis", 400)

    file, page = tmp_path / "r", tmp_path / "page"
    flags = [f"--candidate-key={KEY}", "--record", file, "--report", page]
    result = run("compare", server(), server(fault=fault), *UNTIMED, *flags)
    assert "HTTP 400 refused <key> [<prompt>] my diagnosis" in result.stdout
    assert "Zq7x" not in result.output + file.read_text()
    assert "requests failed: HTTP 400</p>" in page.read_text()
    run("compare", file, file, "--report", page)
    assert "requests failed: http 400</p>" in page.read_text().lower()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    asked, sleep = [], asyncio.sleep
    instant = {"sleep": lambda seconds: sleep(asked.append(seconds) or 0)}
    monkeypatch.setattr(connection, "asyncio", SimpleNamespace(**vars(asyncio) | instant))
    return asked


@pytest.mark.parametrize(
    ("status", "after", "seconds"),
    [(429, "7", 7), (503, "2", 2), (429, "", 1), (429, "Thu, 01 Jan 1970 00:02:00 GMT", 20)],
)
def test_a_busy_server_is_asked_again_when_it_says(
    server, waits, monkeypatch, status, after, seconds
):
    async def fault(number):
        return number in (2, 3) and Response("busy", status, {"Retry-After": after})

    clock = SimpleNamespace(time=lambda: 100, monotonic=time.monotonic)
    monkeypatch.setattr(connection, "time", clock)
    assert compared(server(), server(fault=fault))[0] == 0
    assert waits == [seconds] * 2


@pytest.mark.parametrize(("after", "retries"), [("1", 8 * 5), ("86400", 0)])
def test_a_server_that_stays_busy_is_given_up(server, waits, after, retries):
    busy = server(reply=lambda _: Response("busy", 429, {"Retry-After": after}))
    status, found = compared(server(), busy)
    assert (status, found["candidate"]["errors"], len(waits)) == (1, {"HTTP 429 busy": 8}, retries)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_huge_reply_is_not_read(server, encoding):
    chunks = [bytes(2**20)] * 200
    chunks = [gzip.compress(b"".join(chunks), 1)] if encoding == "gzip" else chunks
    url = server(reply=lambda _: StreamingResponse(chunks, headers={"Content-Encoding": encoding}))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"larger than the limit of 8\.0 MiB"):
        asyncio.run(
            connection.Connection(url, None, 60).request("/v1/completions", {"max_tokens": 2})
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * 2**20


def test_a_compressed_reply_is_read(server):
    def packed(count):
        body = gzip.compress(completion([SURE] * count, count).body)
        return Response(body, headers={"Content-Encoding": "gzip"})

    assert compared(server(), server(reply=packed))[1]["verdict"] == "close"


def test_a_tokenizers_own_code_runs_only_when_trusted(server, tiny_model, tmp_path):
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): ..."
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    command = ["compare", server(), server(), *UNTIMED, "--tokenizer", tmp_path]
    assert "--trust-remote-code" in refusal(*command)
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([*KVQ, *command, "--trust-remote-code"], env=environment, check=True)


@pytest.mark.parametrize(
    ("mode", "cache_format", "is_warned"),
    [("inactive", None, False), ("inactive", "float8_e4m3fn", True), ("write", None, True)],
)
def test_a_quantised_baseline_is_warned_of(server, tmp_path, mode, cache_format, is_warned):
    status = {"mode": mode, "profile": None, "layers": [{"cache_format": cache_format}]}
    file, page = tmp_path / "r", tmp_path / "page"
    recorded_run = run("compare", server(status=status), "--record", file, *UNTIMED)
    succeed("compare", file, server(status=status | {"mode": "kvq4"}), "--report", page)
    for text in (recorded_run.stderr, page.read_text()):
        assert ("--kv-cache-dtype bfloat16" in text) == is_warned
