"""The page in a real browser, while SGLang's real server is frozen, killed and started again."""

import os
import re
import signal
import socket
from urllib.parse import urlsplit

import pytest

from kvq_plugin.admin.standalone import relay_app
from kvq_plugin.profile.digest import digest
from kvq_plugin.profile.native import save_profile
from support.models import make_profile, save_model
from support.operator import send_ordinary_text
from support.sglang_cpu import NEEDS_SGLANG, serving
from support.web import NEEDS_BROWSER, chromium, give_key, new_page

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [NEEDS_SGLANG, NEEDS_BROWSER]

PATIENCE = {"timeout": 60_000}


@pytest.fixture
def pages():
    """SGLang's key guards the page too: one is for `kvq admin`, and one is as behind a gateway."""
    with (
        chromium() as browser,
        new_page(browser) as relayed,
        new_page(browser, extra_http_headers={"Authorization": "Bearer secret"}) as direct,
    ):
        yield relayed, direct


def expect_in_each(pages, selector, text):
    for page in pages:
        expect(page.locator(selector)).to_contain_text(text, **PATIENCE)


def expect_live(pages):
    for page in pages:
        expect(page.get_by_role("alert")).to_be_hidden(**PATIENCE)


def test_a_wrong_key_a_freeze_a_kill_and_another_profile(pages, serve, tmp_path, monkeypatch):
    model, path = save_model(tmp_path / "model"), tmp_path / "p"
    (relayed, direct), first, second = pages, make_profile(), make_profile()
    second.layers[1].v_scale.fill_(2**-16)
    save_profile(first, path)

    with serving(model, tmp_path / "first", "--profile", path) as server:
        direct.goto(f"{server.url}/kvq")
        relayed.goto(serve(relay_app(server.url, None)))
        give_key(relayed, "wrong")
        expect(relayed.get_by_role("alert")).to_have_text("That key was refused.", **PATIENCE)
        expect(relayed.locator("main")).to_be_hidden()
        give_key(relayed, "secret")
        expect_in_each(pages, "#facts", digest(first)[:16])
        expect(relayed.locator("#download")).to_be_hidden()
        send_ordinary_text(server, prompts=1)
        expect_in_each(pages, "#summary", re.compile(r"40\d tokens, 0 clipped"))
        expect(relayed.locator("#download")).to_be_enabled()
        expect(relayed.locator("#download")).to_be_visible()

        # The server leads a process group of its own.
        os.killpg(server.process.pid, signal.SIGSTOP)
        expect_in_each(pages, "#problem", re.compile(r"is not answering.* \d+ seconds old"))
        os.killpg(server.process.pid, signal.SIGCONT)
        expect_live(pages)

        os.killpg(server.process.pid, signal.SIGKILL)
        expect_in_each([direct], "#problem", "cannot be reached")
        expect_in_each([relayed], "#problem", f"the engine at {server.url} did not answer")
        expect_in_each(pages, "#summary", re.compile(r"40\d tokens"))

    save_profile(second, path)
    # The harness asks for any free port, and the open pages need the same one.
    address, listen = ("127.0.0.1", urlsplit(server.url).port), socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda _: listen(address))
    with serving(model, tmp_path / "second", "--profile", path) as server:
        expect_in_each(pages, "#facts", f"{path} (absmax, digest {digest(second)[:16]})")
        expect_live(pages)
        send_ordinary_text(server, prompts=1)
        expect_in_each(pages, "#worst", "Clipping in 2 heads")
        relayed.get_by_role("link", name="Layer 1, V head 0").click()
        expect(relayed.locator("td:focus")).to_have_class("bad severe")
