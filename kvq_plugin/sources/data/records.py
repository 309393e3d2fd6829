"""Turns a record of a data set or a batch file into the prompts that a server would be sent."""

from dataclasses import dataclass, field
from typing import Any

from kvq_plugin.errors import InputError
from kvq_plugin.sources.data.fields import Fields, as_text
from kvq_plugin.sources.data.messages import Message, parse_message, parse_tool
from kvq_plugin.sources.data.omissions import Omissions

_CHAT = ("messages", "conversations", "conversation", "contents")
_PROMPT = ("prompt", "text", "prompt_token_ids", "input_ids")
_REPLY = ("completion", "output", "response")
_SYSTEM = ("system", "system_prompt", "instructions", "systeminstruction", "system_instruction")


@dataclass(frozen=True)
class Completion:
    """A prompt that takes no chat template: any token ids, and then any text."""

    text: str
    token_ids: list[int] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.token_ids)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]]
    adds_generation_prompt: bool
    continues_final_message: bool
    template_options: dict[str, Any]

    @property
    def is_empty(self) -> bool:
        return not any(one.texts or one.reasoning or one.tool_calls for one in self.messages)


Prompt = Completion | Chat


def parse(record: Any, omissions: Omissions) -> list[Prompt]:
    """Raises InputError, with a clause that follows the record's place, if it cannot be used."""
    if isinstance(record, list) and record and not is_part_of_a_record(record[0]):
        return [prompt for one in record for prompt in parse(one, omissions)]
    fields = Fields({"prompt": record} if isinstance(record, str | list) else record)
    if not any(name in fields for name in (*_CHAT, *_PROMPT, "instruction")):
        url, body = fields.take_text("url"), fields.take("body", "request")
        if isinstance(body, dict):
            return _parse_fields(_request(body, url), omissions, is_request=True)
        fields = Fields(record)
    return _parse_fields(fields, omissions, is_request=False)


def is_part_of_a_record(item: Any) -> bool:
    """Whether a list's item is a token id or a chat message, so that the list is one record."""
    if not isinstance(item, dict):
        return type(item) is int
    keys = {key.strip().lower() for key in item}
    is_message = "role" in keys and keys & {"content", "parts", "tool_calls"}
    return bool(is_message) or keys >= {"from", "value"}


def _request(body: dict[str, Any], url: str) -> Fields:
    """Embeddings and the Responses API name their prompt `input`; only the latter is a chat."""
    fields = Fields(body)
    given = fields.take("input")
    if given is None:
        return fields
    is_chat = isinstance(given, str) and url.rstrip("/").endswith("responses")
    rest = {key: value for key, value in body.items() if key.strip().lower() != "input"}
    return Fields(rest | {"prompt": [{"role": "user", "content": given}] if is_chat else given})


def _parse_fields(fields: Fields, omissions: Omissions, *, is_request: bool) -> list[Prompt]:
    prompts: list[Prompt]
    is_chat = any(name in fields for name in _CHAT)
    if turns := fields.take_list(*_CHAT):
        prompts = [_chat(turns + _reply_turns(fields), fields, omissions, is_request)]
    elif "instruction" in fields:
        prompts = [_chat(_alpaca_turns(fields), fields, omissions, is_request)]
    elif (prompt := fields.take(*_PROMPT)) is None and is_chat:
        prompts = [Completion("")]
    elif prompt is None:
        found = ", ".join(f'"{name[:40]}"' for name in fields.names()[:6])
        raise InputError(
            'needs "prompt", "text", "messages", "conversations" or "instruction"'
            + (f", and has {found}" if found else "")
        )
    elif isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        prompts = [_chat(prompt + _reply_turns(fields), fields, omissions, is_request)]
    else:
        prompts = [*_completions(prompt, fields.take_text(*_REPLY))]
    fields.count_unread(omissions)
    return prompts


def _completions(prompt: Any, reply: str) -> list[Completion]:
    """As /v1/completions takes them: a string, token ids, or a list of either."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    completions = []
    for one in prompt if is_batch else [prompt]:
        if not isinstance(one, list):
            completions.append(Completion(as_text(one, "prompt") + reply))
        elif all(type(token) is int and token >= 0 for token in one):
            completions.append(Completion(reply, one))
        else:
            raise InputError("has token ids that are not whole numbers from 0 up")
    return completions


def _reply_turns(fields: Fields) -> list[Any]:
    reply = fields.take(*_REPLY)
    if isinstance(reply, list):
        return reply
    if isinstance(reply, dict) and is_part_of_a_record(reply):
        return [reply]
    return [] if reply in (None, "") else [{"role": "assistant", "content": reply}]


def _alpaca_turns(fields: Fields) -> list[Any]:
    turns = []
    for pair in fields.take_list("history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise InputError('needs pairs of a question and an answer in "history"')
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    question = (fields.take_text("instruction"), fields.take_text("input", "context"))
    turns.append({"role": "user", "content": "\n\n".join(filter(None, question))})
    return turns + _reply_turns(fields)


def _chat(turns: list[Any], fields: Fields, omissions: Omissions, is_request: bool) -> Chat:
    if system := fields.take(*_SYSTEM):
        turns = [{"role": "system", "content": system}, *turns]
    messages = [parse_message(turn, omissions) for turn in turns]
    tools = list(map(parse_tool, fields.take_list("tools", "functions")))

    options = {name: fields.take(name) for name in ("documents", "reasoning_effort")}
    for given in fields.take_list("chat_template_kwargs"):
        options |= given if isinstance(given, dict) else {}
    continues = fields.take("continue_final_message") is True
    # A server always prompts for a reply. A data set's last assistant turn is that reply.
    awaits_reply = is_request or messages[-1].role != "assistant"
    asked = fields.take("add_generation_prompt")
    return Chat(
        messages,
        tools,
        adds_generation_prompt=not continues and (asked if type(asked) is bool else awaits_reply),
        continues_final_message=continues,
        template_options={name: value for name, value in options.items() if value is not None},
    )
