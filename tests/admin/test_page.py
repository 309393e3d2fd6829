"""The page in a real browser."""

import shutil

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse

import kvq_plugin as kvq
from kvq_plugin.admin.router import create_router
from kvq_plugin.admin.standalone import profile_app, relay_app
from kvq_plugin.profile.native import save_profile
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import SampledError, WindowState
from support.deployments import shaped_snapshot, worker_report
from support.models import make_profile, make_shaped_profile

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")


@pytest.fixture
def page():
    errors = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def test_asks_for_the_key_then_maps_headroom_and_clipping(page, serve, guarded_url, tmp_path):
    url, requested = serve(relay_app(guarded_url, None)), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    expect(page.locator("main")).to_be_hidden()
    for key in ("wrong", "secret"):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Show").click()
        if key == "wrong":
            expect(page.get_by_role("alert")).to_have_text("That key was refused.")

    expect(page.locator("#summary")).to_contain_text("kvq writes 2 of 2 layers")
    expect(page.locator("td.bad")).to_have_text("0.50\u00d7")
    expect(page.locator("td.tight")).to_have_text("1.12\u00d7")
    expect(page.locator("td.bad")).to_have_css("background-color", "rgb(178, 24, 43)")
    page.get_by_label("Clipped values").check()
    expect(page.locator("td.bad")).to_have_text("4")

    expect(page.locator("#model")).to_contain_text("<img src=x")
    expect(page.locator("#notes")).to_contain_text("All layers: <img src=x")
    assert page.locator("img").count() == 0
    assert all(address.startswith(url) and "secret" not in address for address in requested)

    with page.expect_download() as download:
        page.get_by_role("button", name="Download a profile").click()
    assert kvq.load_profile(download.value.path()).recipe.name == "live"


def test_shows_a_profiles_scales_without_asking_for_a_key(page, serve, tmp_path):
    save_profile(make_profile(), tmp_path / "p")
    page.goto(serve(profile_app(tmp_path / "p", None)) + "/kvq")
    expect(page.locator("#summary")).to_contain_text("no engine is attached")
    expect(page.locator("td[title]").first).to_have_text("0.13")
    expect(page.locator("td[title]")).to_have_count(12)
    expect(page.get_by_label("API key")).to_be_hidden()
    expect(page.get_by_text("Steps on Q and K")).to_have_count(0)


def test_shows_each_layers_steps(page, serve, tmp_path):
    save_profile(make_shaped_profile(), tmp_path / "p")
    page.goto(serve(profile_app(tmp_path / "p", None)) + "/kvq")
    steps = ["offset, smoothing, rotation, feedback"] * 2 + ["scales only"]
    expect(page.locator("td.steps")).to_have_text(steps)


def test_under_precise_it_counts_q_and_offers_calibration_for_the_download(page, serve):
    async def fetch():
        return shaped_snapshot()

    app = FastAPI()
    app.include_router(create_router(fetch))
    page.goto(serve(app) + "/kvq")
    expect(page.locator("td.query")).to_have_text(["0", "7"])
    expect(page.locator("#summary")).to_contain_text("7 clipped values of Q")
    expect(page.get_by_role("button", name="Download a profile")).to_be_hidden()
    expect(page.get_by_text("kvq calibrate")).to_be_visible()


def test_says_where_kvq_attends_and_why_not(page, serve):
    async def fetch():
        found = shaped_snapshot()
        first, second = found.status.layers
        first.attended_by_kvq, first.attention_reason = True, None
        second.attended_by_kvq, second.attention_reason = False, "it attends with <b>ALiBi</b>"
        found.status.recent_window = WindowState(
            tokens=32, requests=4, bytes=1, request_steps=8, steps_with_window=6
        )
        return found

    app = FastAPI()
    app.include_router(create_router(fetch))
    page.goto(serve(app) + "/kvq")
    expect(page.locator("#summary")).to_contain_text(
        "It attends in 1. The last 32 tokens are read unrounded, in 75.0%"
    )
    expect(page.get_by_text("own attention: it attends with <b>ALiBi</b>")).to_be_visible()


@pytest.mark.parametrize(
    "body",
    [{"detail": "Busy."}, {"error": {"message": "Busy."}}, {"object": "error", "message": "Busy."}],
    ids=["FastAPI", "vLLM", "SGLang"],
)
def test_shows_the_servers_own_error(page, serve, body):
    app = FastAPI()
    app.get("/v1/kvq/{_}")(lambda: JSONResponse(body, 503))
    page.goto(serve(relay_app(serve(app), None)))
    expect(page.get_by_role("alert")).to_contain_text("Busy.")


def test_126_layers_on_a_phone(page, serve):
    async def fetch():
        sampled = SampledError(samples=3, squares=(0.15**2, 0.02**2))
        fields = {"sampled_error": sampled, "expected_error": (0.05, 0.02), "steps": ["rotation"]}
        keys = {index: [56] * 8 for index in range(126)}
        found = merge([worker_report(keys, shard=HeadShard(0, 8, 8), model="m" * 200, **fields)])
        for layer in found.status.layers[3:]:
            layer.notes = ["a note"]
        return found

    app = FastAPI()
    app.include_router(create_router(fetch))
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(serve(app) + "/kvq")
    expect(page.locator("#drift.high")).to_contain_text("3 times what the profile's fit predicted")
    expect(page.locator("#notes")).to_have_text("Layer 3\u2013125: a note")
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    # Far down and to the right, a cell still has its layer and its head beside it.
    last = page.locator("tbody tr").last
    last.locator("td[title]").last.scroll_into_view_if_needed()
    page.locator("#scroller").scroll_into_view_if_needed()
    for label in (last.get_by_role("rowheader"), page.get_by_role("columnheader", name="7").last):
        expect(label).to_be_in_viewport(ratio=0.9)
    assert page.locator("#scroller").evaluate("one => one.scrollLeft * one.scrollTop") > 0

    page.get_by_label("Live error").check()
    expect(page.locator("td.drift.bad")).to_have_text(["3\u00d7"] * 126)
    assert page.locator("#scroller").evaluate("one => one.scrollWidth <= one.clientWidth")
