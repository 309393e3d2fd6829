"""Serves an app on loopback, in a thread, and opens it in a browser."""

import contextlib
import shutil
import socket
import threading

import pytest
import uvicorn

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
NEEDS_BROWSER = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")


@contextlib.contextmanager
def served(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def chromium():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


@contextlib.contextmanager
def new_page(browser, **options):
    """An error in the page's script fails the test."""
    errors = []
    with browser.new_page(**options) as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Show").click()
