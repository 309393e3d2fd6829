"""What kvq asks of one server."""

import contextlib
from typing import Any

from pydantic import BaseModel, Field

from kvq_plugin.errors import InputError
from kvq_plugin.evaluate.compare import replies
from kvq_plugin.evaluate.compare.connection import Connection
from kvq_plugin.evaluate.compare.recording import TOP_TOKENS, Position
from kvq_plugin.text_formats import validated

_GREEDY = {"temperature": 0, "ignore_eos": True}


class ServedModel(BaseModel):
    id: str
    root: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ServedModel] = Field(min_length=1)


class Client:
    """A request that fails in any way raises InputError."""

    def __init__(self, connection: Connection, *, wants_ids: bool) -> None:
        self.connection, self._wants_ids = connection, wants_ids
        self._uses_generate = False

    async def greet(self) -> ServedModel:
        """The first model, which in both engines is the model itself and not an adapter."""
        model = validated(_Models, await self.connection.request("/v1/models")).data[0]
        # SGLang lists ids only on its own route, which a gateway may not pass on.
        if self._wants_ids and model.owned_by == "sglang":
            with contextlib.suppress(InputError):
                await self._generate([0], 2)
                self._uses_generate = True
        return model

    async def setup(self) -> tuple[str | None, list[str]]:
        """In words, and the formats of a quantised cache. Both come from kvq's endpoint."""
        try:
            status = await self.connection.request("/v1/kvq/status")
            profile = status["profile"]
            fit = (
                f", {profile['recipe']['name']} profile {profile['sha256'][:8]}" if profile else ""
            )
            formats = {layer.get("cache_format") for layer in status.get("layers", ())}
            return f"kvq's mode is {status['mode']}{fit}", sorted(map(str, formats - {None}))
        except (InputError, AttributeError, KeyError, TypeError):
            return None, []

    async def decode(self, model: str, prompt: list[int], new_tokens: int) -> list[Position]:
        if self._uses_generate:
            return await self._generate(prompt, new_tokens)
        reply = await self._complete(
            model,
            prompt,
            new_tokens,
            logprobs=TOP_TOKENS,
            return_token_ids=True,
            return_tokens_as_token_ids=self._wants_ids,
        )
        return replies.from_completion(reply)

    async def count_decoded(self, model: str, prompt: list[int], new_tokens: int) -> int:
        return replies.count_tokens(await self._complete(model, prompt, new_tokens))

    async def _complete(self, model: str, prompt: list[int], new_tokens: int, **extra: int) -> Any:
        body = {"model": model, "prompt": prompt, "max_tokens": new_tokens, **_GREEDY, **extra}
        return await self.connection.request("/v1/completions", body, new_tokens)

    async def _generate(self, prompt: list[int], new_tokens: int) -> list[Position]:
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": new_tokens, **_GREEDY},
            "return_logprob": True,
            "top_logprobs_num": TOP_TOKENS,
        }
        return replies.from_generation(await self.connection.request("/generate", body, new_tokens))
