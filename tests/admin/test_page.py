"""The page in a real browser."""

import re
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse

import kvq_plugin as kvq
from kvq_plugin.admin.router import create_router
from kvq_plugin.admin.standalone import profile_app, relay_app
from kvq_plugin.profile.native import save_profile
from kvq_plugin.runtime.merge import merge
from kvq_plugin.runtime.profiles import describe
from kvq_plugin.runtime.sharding import HeadShard
from kvq_plugin.runtime.worker_report import SampledError, WindowState
from support.deployments import shaped_snapshot, snapshot, worker_report
from support.models import make_profile, make_shaped_profile
from support.web import NEEDS_BROWSER, chromium, give_key, new_page

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = NEEDS_BROWSER

PHONE = {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture
def watch(page, serve):
    """Opens the page on a server, whose snapshot each later call replaces."""
    snapshots, app = [], FastAPI()

    async def fetch():
        return snapshots[-1]

    def watch(found):
        snapshots.append(found)
        if len(snapshots) == 1:
            app.include_router(create_router(fetch))
            page.goto(serve(app) + "/kvq")

    return watch


def test_asks_for_the_key_then_maps_headroom_and_clipping(page, serve, guarded_url):
    url, requested = serve(relay_app(guarded_url, None)), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    expect(page.locator("main")).to_be_hidden()
    problems = {
        "wrong": "That key was refused.",
        "\u5bc6": "That key has characters that an HTTP header cannot carry.",
    }
    for key, problem in problems.items():
        give_key(page, key)
        expect(page.get_by_role("alert")).to_have_text(problem)
        expect(page.get_by_label("API key")).to_have_value("")
    give_key(page, "secret")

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


def test_under_precise_it_counts_q_and_offers_calibration_for_the_download(page, watch):
    watch(shaped_snapshot())
    expect(page.locator("td.query")).to_have_text(["0", "7"])
    expect(page.locator("#summary")).to_contain_text("7 clipped values of Q")
    expect(page.get_by_role("button", name="Download a profile")).to_be_hidden()
    expect(page.get_by_text("kvq calibrate")).to_be_visible()


def test_says_where_kvq_attends_and_why_not(page, watch):
    found = shaped_snapshot()
    first, second = found.status.layers
    first.attended_by_kvq, first.attention_reason = True, None
    second.attended_by_kvq, second.attention_reason = False, "it attends with <b>ALiBi</b>"
    found.status.recent_window = WindowState(
        tokens=32, requests=4, bytes=1, request_steps=8, steps_with_window=6
    )
    watch(found)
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


def large_snapshot(keys, **options):
    """126 layers of 8 heads, whose live error is three times the fit's."""
    sampled = SampledError(samples=3, squares=(0.15**2, 0.02**2))
    fields = {"sampled_error": sampled, "expected_error": (0.05, 0.02), "steps": ["rotation"]}
    keys = {index: [56] * 8 for index in range(126)} | keys
    return merge([worker_report(keys, shard=HeadShard(0, 8, 8), **fields, **options)])


def is_on_top(cell):
    """Whether a user sees its centre, which a sticky label or the banner may cover."""
    return cell.evaluate(
        """cell => {
            const { x, y, width, height } = cell.getBoundingClientRect();
            return cell.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )


def test_126_layers_on_a_phone(page, watch):
    found = large_snapshot({}, model="m" * 200)
    for layer in found.status.layers[3:]:
        layer.notes = ["a note"]
    page.set_viewport_size(PHONE)
    watch(found)
    expect(page.locator("#drift.high")).to_contain_text("3 times what the profile's fit predicted")
    expect(page.locator("#notes")).to_have_text("Layer 3\u2013125: a note")
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    # Far down and to the right, a cell still has its layer and its head beside it.
    last = page.locator("tbody tr").last
    last.locator("td[title]").last.scroll_into_view_if_needed()
    page.locator("#scroller").scroll_into_view_if_needed()
    for label in (last.get_by_role("rowheader"), page.get_by_role("columnheader", name="V7")):
        expect(label).to_be_in_viewport(ratio=0.9)
        assert is_on_top(label)
    assert is_on_top(page.get_by_role("columnheader", name="Layer"))
    assert page.locator("#scroller").evaluate("one => one.scrollLeft * one.scrollTop") > 0

    page.get_by_label("Live error").check()
    expect(page.locator("td.drift.bad")).to_have_text(["3\u00d7"] * 126)
    assert page.locator("#scroller").evaluate("one => one.scrollWidth <= one.clientWidth")


def test_the_worst_of_each_kind_are_named_first_and_link_to_their_cells(page, watch):
    keys = {index: [250] * 8 for index in range(100)}
    keys |= {70: [250] * 7 + [2240], 110: [56] * 5 + [float("nan"), 56, 56]}
    found = large_snapshot(keys)
    for layer in found.status.layers:
        layer.live_error.drift = 9 if layer.index == 101 else 1
    found.scales.layers[110].k[5].headroom = 4  # Its other values are fine.
    found.scales.layers[120].q_clipped = 5
    page.set_viewport_size(PHONE)
    watch(found)

    expect(page.locator("#drift")).not_to_have_class("high")
    expect(page.locator("#worst")).to_contain_text("Clipping in 800 heads")
    links = page.locator("#worst a")
    expect(links).to_have_count(6)
    named = [
        (0, "Layer 110, K head 5", "NaN", "broken"),
        (1, "Layer 101", "9\u00d7", "drift bad"),
        (2, "Layer 70, K head 7", "0.10\u00d7", "bad severe"),
        (3, "Layer 0, K head 0", "0.90\u00d7", "bad mild"),
        (5, "Layer 120", "5", "query bad severe"),
    ]
    for place, name, figure, kind in named:
        expect(links.nth(place)).to_have_text(name)
        links.nth(place).click()
        cell = page.locator("td:focus")
        expect(cell).to_have_text(figure)
        expect(cell).to_have_class(kind)
        assert is_on_top(cell)
    for view in ("Headroom", "Clipped values", "Scales"):
        page.get_by_label(view).check()
        expect(page.locator("td.broken")).to_have_count(1)


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda route: None, "is not answering"),
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(body="<h1>A proxy</h1>"), "is not kvq's"),
        (lambda route: route.fulfill(json={}), "is not kvq's"),
    ],
    ids=["frozen", "stopped", "not JSON", "other JSON"],
)
def test_old_figures_get_a_banner_that_stays_in_view_and_gives_their_age(page, watch, fail, cause):
    page.clock.install()
    page.set_viewport_size(PHONE)
    watch(large_snapshot({}))
    expect(page.locator("#map")).to_be_visible()
    page.mouse.wheel(0, 5000)
    expect(page.locator("h1")).not_to_be_in_viewport()

    page.route("**/v1/kvq/*", fail)
    page.wait_for_event("request")
    page.clock.run_for(7000)  # With the wait for that request, under ten seconds.
    banner = page.get_by_role("alert")
    expect(banner).to_contain_text(re.compile(rf"{cause}.* \d+ seconds old"), timeout=1000)
    assert is_on_top(banner)
    assert is_on_top(page.get_by_role("columnheader", name="K0"))
    page.clock.fast_forward("05:00")
    expect(banner).to_contain_text("5 minutes old")
    page.unroute_all()
    expect(banner).to_be_hidden(timeout=30_000)


def test_a_refresh_keeps_the_selection_and_shows_new_digests_and_warnings(page, watch):
    def with_profile(layers, tokens, warnings):
        found = snapshot()
        found.status.profile = describe(make_profile(layers), Path("p"))
        found.status.draft_profile = describe(make_profile(layers + 2), Path("draft"))
        found.status.warnings, found.scales.layers[0].tokens = warnings, tokens
        return found

    old, new = with_profile(2, 9, []), with_profile(3, 12345, ["<b>Layer 1</b> clips"])
    new.scales.layers[1].k[1].headroom = 0.4
    watch(old)
    for selector, before, after in [("#summary", old, new), ("td.bad", new, old)]:
        expect(page.locator("#facts")).to_contain_text(before.status.profile.sha256[:16])
        expect(page.locator("li.warning")).to_have_text(before.status.warnings)
        page.locator(selector).evaluate(
            "({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, text.length)"
        )
        was = page.locator(selector).inner_text()
        watch(after)
        expect(page.locator("#facts")).to_contain_text(after.status.draft_profile.sha256[:16])
        assert page.evaluate("String(getSelection())") == page.locator(selector).inner_text() != was


def test_a_view_whose_figures_are_gone_gives_way_to_another(page, watch):
    watch(shaped_snapshot())
    page.get_by_label("Live error").check()
    watch(snapshot())
    expect(page.get_by_label("Live error")).to_be_hidden()
    expect(page.get_by_label("Headroom")).to_be_checked()
    expect(page.locator("td[title]")).to_have_count(8)


def test_no_figure_is_rounded_across_its_limit(page, watch):
    found = merge([worker_report({0: [224 / 0.996, 224 / 1.249]})])
    found.status.recent_window = WindowState(
        tokens=32, requests=4, bytes=1, request_steps=10_000, steps_with_window=9999
    )
    watch(found)
    expect(page.locator("td.bad")).to_have_text("0.99\u00d7")
    expect(page.locator("td.tight")).to_have_text("1.24\u00d7")
    expect(page.locator("#summary")).to_contain_text("99.9%")


@pytest.mark.parametrize(
    ("keys", "left_to_engine", "dtype"),
    [
        ([1, 1], (0, 1), None),
        ([1, 1], (0, 1), "float8_e4m3fn"),
        ([1, 1], (1,), "float8_e4m3fn"),
        (None, (), "float8_e4m3fn"),
    ],
    ids=["16 bits", "inactive", "partly written", "no traffic"],
)
def test_a_download_that_must_fail_is_not_offered(page, watch, keys, left_to_engine, dtype):
    state, counters = worker_report({0: [1, 1], 1: keys}, cache_format=dtype)
    for index in left_to_engine:
        state.layers[index].reason = "a reason"
    watch(merge([(state, counters)]))
    expect(page.locator("#no-profile")).to_be_visible()
    expect(page.get_by_role("button", name="Download a profile")).to_be_hidden()
    assert page.request.get(page.url.replace("/kvq", "/v1/kvq/profile")).status == 409
