import asyncio

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import kvq_plugin as kvq
from kvq_plugin.admin import page, source
from kvq_plugin.admin.router import create_router
from support.deployments import shaped_snapshot, snapshot


def client_for(fetch):
    app = FastAPI()
    app.include_router(create_router(fetch))
    return TestClient(app)


def client_showing(state):
    async def fetch():
        return state

    return client_for(fetch)


def test_scales_carry_the_live_figures():
    client = client_showing(snapshot())
    layers = client.get("/v1/kvq/scales").json()["layers"]
    assert layers[1]["k"] == [
        {"head": 0, "scale": 0.5, "amax": 0, "headroom": None, "clipped": 0, "non_finite": 4},
        {"head": 1, "scale": 0.5, "amax": 448, "headroom": 0.5, "clipped": 4, "non_finite": 0},
    ]
    assert client.get("/v1/kvq/scales/1").json() == layers[1]
    assert client.get("/v1/kvq/scales/layers.0.attn").json() == layers[0]


@pytest.mark.parametrize("layer", ["2", "-1", "None", "1.0", "9" * 5000])
def test_an_unknown_layer_is_a_404(layer):
    assert client_showing(snapshot()).get(f"/v1/kvq/scales/{layer}").status_code == 404


def test_every_route_is_read_only_and_in_the_schema():
    schema = client_showing(snapshot()).get("/openapi.json").json()
    routes = ["status", "scales", "scales/{layer}", "metrics", "profile"]
    assert {path: list(methods) for path, methods in schema["paths"].items()} == {
        path: ["get"] for path in ["/kvq", *(f"/v1/kvq/{route}" for route in routes)]
    }
    assert {"Status", "Scales", "Head"} <= set(schema["components"]["schemas"])


def test_metrics_keep_names_as_text():
    name = 'a"b\\c\n} 1\nevil{'
    text = client_showing(snapshot(model=name)).get("/v1/kvq/metrics").text
    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]
    assert samples[0].labels["model"] == name
    clipped = [one for one in samples if one.name == "kvq_clipped_values_total" and one.value]
    assert [(one.labels, one.value) for one in clipped] == [
        ({"layer": "layers.1.attn", "tensor": "k", "head": "1"}, 4)
    ]


def test_the_live_profile_loads_and_covers_the_traffic(tmp_path):
    (tmp_path / "live").write_bytes(client_showing(snapshot()).get("/v1/kvq/profile").content)
    profile = kvq.load_profile(tmp_path / "live")
    assert profile.recipe.name == "live"
    assert profile.layers[0].k_scale.tolist() == [0.25, 1.0]
    assert profile.layers[1].k_scale[1] == 2.0
    assert profile.layers[1].q_scale == 2.0


def test_pollers_share_one_request_to_the_engine(monkeypatch):
    calls = []

    async def fetch():
        calls.append(1)
        return snapshot()

    monkeypatch.setattr(source, "MAX_AGE_SECONDS", 3600)
    with client_for(fetch) as client:
        for route in ("status", "scales", "metrics") * 5:
            assert client.get(f"/v1/kvq/{route}").status_code == 200
        assert len(calls) == 1
        monkeypatch.setattr(source, "MAX_AGE_SECONDS", 0)
        client.get("/v1/kvq/status")
        assert len(calls) == 2


def test_a_stuck_worker_gives_503_and_is_asked_only_once(monkeypatch):
    calls, freed = [], asyncio.Event()

    async def fetch():
        calls.append(1)
        await freed.wait()
        return snapshot()

    monkeypatch.setattr(source, "TIMEOUT_SECONDS", 0.05)
    with client_for(fetch) as client:
        replies = [client.get("/v1/kvq/status") for _ in range(3)]
        assert [reply.status_code for reply in replies] == [503] * 3
        assert "did not answer" in replies[0].json()["detail"]
        assert len(calls) == 1
        assert client.get("/kvq").status_code == 200
        monkeypatch.setattr(source, "TIMEOUT_SECONDS", 60)
        client.portal.call(freed.set)
        assert client.get("/v1/kvq/status").status_code == 200


def test_a_dead_engine_gives_503():
    async def fetch():
        raise RuntimeError("EngineCore died")

    reply = client_for(fetch).get("/v1/kvq/scales")
    assert reply.status_code == 503
    assert "EngineCore died" in reply.json()["detail"]


def test_metrics_without_layers_sum_them_up_and_say_what_runs():
    def series(query):
        text = client_showing(shaped_snapshot()).get(f"/v1/kvq/metrics{query}").text
        return [one for family in text_string_to_metric_families(text) for one in family.samples]

    whole = series("?per_layer=false")
    assert {one.name for one in whole} == {one.name for one in series("")}
    assert not [one for one in whole if {"layer", "head"} & one.labels.keys()]
    values = {(one.name, one.labels.get("tensor")): one.value for one in whole}
    assert (values["kvq_headroom", "k"], values["kvq_clipped_values_total", "k"]) == (0.5, 4)
    assert (values["kvq_tokens_total", None], values["kvq_error_samples_total", None]) == (1, 6)
    assert (values["kvq_key_error", None], values["kvq_error_drift", None]) == (0.04, 1)
    assert (whole[0].name, whole[0].labels["mode"]) == ("kvq_info", "attention")


@pytest.mark.parametrize(
    ("fields", "mode"),
    [
        ({"cache_format": "kvq4"}, "kvq4"),
        ({}, "attention"),
        ({"attended_by_kvq": False}, "write"),
        ({"attended_by_kvq": False, "written_by_kvq": False}, "inactive"),
    ],
)
def test_the_status_names_the_mode(fields, mode):
    state = snapshot()
    state.status.layers = [one.model_copy(update=fields) for one in state.status.layers]
    assert client_showing(state).get("/v1/kvq/status").json()["mode"] == mode


@pytest.mark.parametrize(
    ("host", "options", "end"),
    [
        (None, {}, "is at http://127.0.0.1:81/kvq"),
        ("::", {"has_tls": True}, "is at https://[::1]:81/kvq"),
        ("0.0.0.0", {"is_guarded": True}, "run: kvq admin --url http://127.0.0.1:81"),
        ("::1", {"is_guarded": True}, "run: kvq admin --url 'http://[::1]:81'"),
    ],
)
def test_the_log_says_where_the_page_is(host, options, end):
    assert page.whereabouts(host, 81, **{"has_tls": False} | options).endswith(end)
