import asyncio
import json
import socket

import httpx
import pytest
from fastapi import FastAPI, Header
from fastapi.responses import RedirectResponse, StreamingResponse
from fastapi.testclient import TestClient

from kvq_plugin.admin import relay
from kvq_plugin.admin.standalone import profile_app, relay_app
from kvq_plugin.profile import native
from kvq_plugin.profile.native import save_profile
from support.commands import KVQ, refusal
from support.models import make_profile, make_shaped_profile
from support.servers import running

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture
def profile_path(tmp_path):
    save_profile(make_profile(), tmp_path / "p.safetensors")
    return tmp_path / "p.safetensors"


def test_kvq_admin_serves_a_profile_behind_its_key(profile_path, tmp_path):
    with running([*KVQ, "admin", profile_path, "--api-key", "secret"], tmp_path / "log") as server:
        server.wait_until_ready("/kvq")
        for route in ("status", "scales", "scales/0", "metrics", "profile"):
            codes = [
                server.request(f"/v1/kvq/{route}", key=key)[0] for key in (None, "nöpe", "secret")
            ]
            assert codes == [401, 401, 200]
        layer = json.loads(server.request("/v1/kvq/scales/1", key="secret")[1])
        assert [head["scale"] for head in layer["k"]] == [0.25, 0.265625]
        assert layer["k"][0]["amax"] is None
        assert server.request("/v1/kvq/profile", key="secret")[1] == profile_path.read_bytes()
        assert b"0.265" not in server.request("/kvq")[1]


def test_kvq_admin_names_what_is_wrong(profile_path):
    assert "either a profile or --url" in refusal("admin")
    assert "http://HOST:PORT" in refusal("admin", "--url", "file:///tmp")
    assert "not empty" in refusal("admin", profile_path, "--api-key", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("admin", profile_path, "--port", taken.getsockname()[1])


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/kvq"])
def test_the_relay_passes_on_the_callers_key_and_only_kvqs_routes(guarded_url, suffix):
    client = TestClient(relay_app(guarded_url + suffix, None))
    assert client.get("/kvq").status_code == 200
    assert client.get("/v1/kvq/scales/1").status_code == 401
    assert client.get("/v1/kvq/scales/1", headers=KEY).json()["index"] == 1
    for route in ("models", "status/x", "scales/%2e%2e", "scales/%2e%2e%2f%2e%2e%2fopenapi.json"):
        assert client.get(f"/v1/kvq/{route}", headers=KEY).status_code == 404


def test_the_relay_follows_no_redirect_and_reports_an_absent_engine(serve, guarded_url):
    app = FastAPI()
    app.get("/v1/kvq/status")(lambda: RedirectResponse(f"{guarded_url}/v1/kvq/status"))
    assert (
        TestClient(relay_app(serve(app), None)).get("/v1/kvq/status", headers=KEY).status_code
        == 502
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = relay_app(f"http://127.0.0.1:{closed.getsockname()[1]}", None)
        assert TestClient(absent).get("/v1/kvq/status").status_code == 503


def test_the_relays_own_key_never_reaches_the_engine(serve):
    app = FastAPI()

    @app.get("/v1/kvq/status")
    def echo(authorization: str | None = Header(None)):
        return authorization

    for engine_key, sent in ((None, None), ("other", "Bearer other")):
        client = TestClient(relay_app(serve(app), "secret", engine_key))
        assert client.get("/v1/kvq/status").status_code == 401
        assert client.get("/v1/kvq/status", headers=KEY).json() == sent


@pytest.mark.parametrize(("key", "cause"), [(None, "needs a key"), ("wrong", "refused the key")])
def test_an_engine_that_refuses_the_relay_is_not_blamed_on_the_caller(guarded_url, key, cause):
    reply = TestClient(relay_app(guarded_url, "secret", key)).get("/v1/kvq/status", headers=KEY)
    assert reply.status_code == 502
    assert f"{cause}; give its own with --engine-api-key" in reply.json()["detail"]
    assert "add --api-key" in refusal("admin", "--url", guarded_url, "--engine-api-key", "secret")


def test_a_reply_that_trickles_meets_the_deadline(serve, monkeypatch):
    async def trickle():
        for _ in range(200):
            yield b" "
            await asyncio.sleep(0.05)

    app = FastAPI()
    app.get("/v1/kvq/status")(lambda: StreamingResponse(trickle()))
    monkeypatch.setattr(relay, "DEADLINE_SECONDS", 0.3)
    reply = TestClient(relay_app(serve(app), None)).get("/v1/kvq/status")
    assert reply.status_code == 503
    assert reply.json()["detail"].endswith("did not answer within 0.3 seconds")


def test_a_download_makes_no_other_request_wait(serve, tmp_path, monkeypatch):
    save_profile(make_shaped_profile(head_size=256, heads=16), tmp_path / "p")
    url = serve(profile_app(tmp_path / "p", None)) + "/v1/kvq"
    monkeypatch.delattr(native, "to_bytes")  # which is too slow for a request
    with httpx.Client(trust_env=False) as client, client.stream("GET", f"{url}/profile") as file:
        assert client.get(f"{url}/status").status_code == 200
        assert file.read() == (tmp_path / "p").read_bytes()
