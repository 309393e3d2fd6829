"""JSON over HTTP, within limits of time and size. No error repeats the API key."""

import asyncio
import email.utils
import json
import re
import time
import zlib
from typing import Any

import httpx

from kvq_plugin.errors import InputError, cause_of

MOST_RETRIES = 5  # of one request, while the server answers no other
REPLY_BYTES, REPLY_BYTES_PER_TOKEN = 8 * 2**20, 4 * 2**10
_QUOTED_CHARACTERS = 300
_KEY_PIECE = 4  # characters
_TOKEN_IDS = re.compile(r"\d+(,\s*\d+){3,}")


class Connection:
    """A request that fails in any way raises InputError."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, self._key, self._timeout = url, (key or "").strip(), timeout
        self._answered = 0
        authorization = {"Authorization": f"Bearer {self._key}"} if key else {}
        # It follows no redirect, which could carry the key to another host.
        self.http = httpx.AsyncClient(
            headers={"Accept-Encoding": "gzip", **authorization},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )

    async def request(self, path: str, body: object = None, new_tokens: int = 0) -> Any:
        limit = REPLY_BYTES + REPLY_BYTES_PER_TOKEN * new_tokens
        try:
            contents = await asyncio.wait_for(self._retrying(path, body, limit), self._timeout)
        except asyncio.TimeoutError:
            raise InputError(f"no reply within {self._timeout:g} s; see --timeout") from None
        except (httpx.HTTPError, zlib.error) as error:
            raise InputError(f"the connection failed: {self._quoted(cause_of(error))}") from None
        try:
            return json.loads(contents)
        except (ValueError, RecursionError):
            raise InputError("the reply is not JSON") from None

    async def _retrying(self, path: str, body: object, limit: int) -> bytearray:
        method, retries = "GET" if body is None else "POST", 0
        deadline, answered = time.monotonic() + self._timeout, self._answered
        while True:
            async with self.http.stream(method, self.url + path, json=body) as reply:
                contents = await _read(reply, limit)
            if reply.is_success:
                self._answered += 1
                return contents
            retries = retries + 1 if answered == self._answered else 1
            answered, wait = self._answered, _seconds_to_wait(reply)
            if wait is None or retries > MOST_RETRIES or wait > deadline - time.monotonic():
                message = self._quoted(contents.decode(errors="replace"))
                raise InputError(f"HTTP {reply.status_code} {message}")
            await asyncio.sleep(wait)

    def _quoted(self, text: str) -> str:
        """A server may echo the key escaped or in part, so any word with a piece of it goes."""
        key = self._key.replace("\\", "") or self._key
        starts = range(max(len(key) - _KEY_PIECE, 0) + 1) if key else ()
        pieces = {key[at : at + _KEY_PIECE] for at in starts}
        words = _TOKEN_IDS.sub("<prompt>", text[: 4 * _QUOTED_CHARACTERS]).split()
        shown = (
            "<key>" if any(piece in word.replace("\\", "") for piece in pieces) else word
            for word in words
        )
        return " ".join(shown)[:_QUOTED_CHARACTERS]


async def _read(reply: httpx.Response, limit: int) -> bytearray:
    """httpx's own decoding would unpack each chunk whole, however large that makes it."""
    is_packed = reply.headers.get("Content-Encoding") == "gzip"
    contents, gzip = bytearray(), zlib.decompressobj(zlib.MAX_WBITS | 16)
    async for chunk in reply.aiter_raw():
        contents += gzip.decompress(chunk, limit + 1) if is_packed else chunk
        if max(len(contents), reply.num_bytes_downloaded) > limit:
            raise InputError(f"the reply is larger than the limit of {limit / 2**20:.1f} MiB")
    return contents


def _seconds_to_wait(reply: httpx.Response) -> float | None:
    """None unless the server asks for a retry."""
    after = reply.headers.get("Retry-After", "")
    if reply.status_code != 429 and not (reply.status_code == 503 and after):
        return None
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    try:
        return email.utils.parsedate_to_datetime(after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 1
