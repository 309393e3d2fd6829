"""One server's OpenAI-compatible API."""

import asyncio
import math
from typing import Any

import httpx
from pydantic import BaseModel, Field

from kvq_plugin.errors import InputError, cause_of
from kvq_plugin.evaluate.compare.recording import Position
from kvq_plugin.text_formats import validated

TOP_TOKENS = 20  # vLLM's default limit
_QUOTED_CHARACTERS = 300


class ServedModel(BaseModel):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ServedModel] = Field(min_length=1)


class _LogProbs(BaseModel):
    tokens: list[str]
    top_logprobs: list[dict[str, float | None]]


class _Choice(BaseModel):
    logprobs: _LogProbs | None = None


class _Usage(BaseModel):
    completion_tokens: int = Field(gt=0)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage


class Client:
    """A request that fails in any way raises InputError."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.url, self._key, self._timeout = url, key and key.strip(), timeout
        # It follows no redirect, which could carry the key to another host.
        self.http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None),
        )

    async def served_model(self) -> ServedModel:
        """The first, which in both engines is the model itself and not an adapter."""
        return validated(_Models, await self._request("/v1/models")).data[0]

    async def setup(self) -> str | None:
        """None for a server without kvq's endpoint."""
        try:
            status = await self._request("/v1/kvq/status")
            profile = status["profile"]
            fit = (
                f", {profile['recipe']['name']} profile {profile['sha256'][:8]}" if profile else ""
            )
            return f"kvq's mode is {status['mode']}{fit}"
        except (InputError, KeyError, TypeError):
            return None

    async def decode(self, model: str, prompt: list[int], new_tokens: int) -> list[Position]:
        completion = await self._complete(model, prompt, new_tokens, logprobs=TOP_TOKENS)
        found = completion.choices[0].logprobs
        if not found or not found.tokens or len(found.tokens) != len(found.top_logprobs):
            raise InputError("the reply has no log-probabilities")
        positions = [
            Position(
                token=token,
                log_probs=[
                    (one, x) for one, x in top.items() if x is not None and math.isfinite(x)
                ],
            )
            for token, top in zip(found.tokens, found.top_logprobs, strict=True)
        ]
        if not all(position.log_probs for position in positions):
            raise InputError("the reply's log-probabilities are not finite")
        return positions

    async def generate(self, model: str, prompt: list[int], new_tokens: int) -> int:
        """How many tokens came."""
        return (await self._complete(model, prompt, new_tokens)).usage.completion_tokens

    async def _complete(
        self, model: str, prompt: list[int], new_tokens: int, **options: int
    ) -> _Completion:
        body = {"model": model, "prompt": prompt, "max_tokens": new_tokens, **options}
        reply = await self._request(
            "/v1/completions", body | {"temperature": 0, "ignore_eos": True}
        )
        try:
            return validated(_Completion, reply)
        except InputError as error:
            raise InputError(f"the reply is no completion ({error})") from None

    async def _request(self, path: str, body: object = None) -> Any:
        sent = self.http.request("GET" if body is None else "POST", self.url + path, json=body)
        try:
            reply = await asyncio.wait_for(sent, self._timeout)
        except asyncio.TimeoutError:
            raise InputError(f"no reply within {self._timeout:g} s; see --timeout") from None
        except httpx.HTTPError as error:
            raise InputError(cause_of(error)) from None
        if not reply.is_success:
            quoted = reply.text.replace(self._key, "<key>") if self._key else reply.text
            raise InputError(f"HTTP {reply.status_code} {quoted[:_QUOTED_CHARACTERS]}")
        try:
            return reply.json()
        except (ValueError, RecursionError):
            raise InputError("the reply is not JSON") from None
