"""The dashboard: one HTML file with no data in it, so that it needs no API key."""

import base64
import functools
import hashlib
import shlex
from pathlib import Path

import httpx
from fastapi import APIRouter
from fastapi.responses import HTMLResponse

router = APIRouter()

_SCRIPTS = ("dom", "figures", "tables", "worst", "summary", "server", "page")  # joined in order


@router.get("/kvq", response_class=HTMLResponse, tags=["kvq"])
async def kvq_page() -> HTMLResponse:
    """Each layer's live error, and a heat map of headroom and clipping by layer and head."""
    html, policy = _assemble()
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


def whereabouts(host: str | None, port: int, *, has_tls: bool, is_guarded: bool = False) -> str:
    """The log line with the page's URL. A browser cannot open a page that an API key guards."""
    name = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host or "", host)
    url = str(httpx.URL(scheme="https" if has_tls else "http", host=name, port=port))
    if is_guarded:
        command = shlex.join(["kvq", "admin", "--url", url])
        return f"--api-key guards kvq's page too. To open it, run: {command}"
    return f"kvq's page is at {url}/kvq"


@functools.cache
def _assemble() -> tuple[str, str]:
    html, style = _static("page.html"), _static("page.css")
    script = "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; connect-src 'self'; style-src {_hash(style)}; "
        f"script-src {_hash(script)}; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _static(name: str) -> str:
    return Path(__file__).with_name("static").joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
