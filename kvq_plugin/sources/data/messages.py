"""Turns the messages of OpenAI's, ShareGPT's and Gemini's records into those of a chat template."""

import json
from dataclasses import dataclass, field
from typing import Any

from kvq_plugin.errors import InputError
from kvq_plugin.sources.data.fields import Fields, decoded, medium_of
from kvq_plugin.sources.data.omissions import Omission, Omissions

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


@dataclass
class Message:
    role: str
    texts: list[str]  # one for each part
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)  # name and tool_call_id


def parse_message(value: Any, omissions: Omissions) -> Message:
    fields = Fields(value)
    role = fields.take_text("role", "from").strip().lower()
    if not role:
        raise InputError('has a message with no "role" or "from"')
    message = Message(
        _ROLES.get(role, role),
        texts=[],
        reasoning=fields.take_text("reasoning", "reasoning_content", "thinking"),
        tool_calls=list(map(_tool_call, fields.take_list("tool_calls", "function_call"))),
        labels={
            name: fields.take_text(name) for name in ("name", "tool_call_id") if name in fields
        },
    )
    if role == "function_call":  # ShareGPT's turn of calls
        message.role = "assistant"
        message.tool_calls += map(_tool_call, fields.take_list("value", "content"))
    content = fields.take("content", "value", "parts", "text", "refusal")
    if isinstance(content, dict) and "parts" in content:
        content = content["parts"]
    if message.role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    for part in content if isinstance(content, list) else [content]:
        _add_part(message, part, omissions)
    fields.count_unread(omissions)
    return message


def parse_tool(value: Any) -> dict[str, Any]:
    """The schema is passed on as it stands: the model sees its keys' case and order."""
    tool = decoded(value, "tools")
    if not isinstance(tool, dict):
        raise InputError('needs objects in "tools"')
    if "name" in tool and "function" not in tool:
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool


def _tool_call(value: Any) -> dict[str, Any]:
    call = Fields(value)
    nested = call.take("function")
    function = Fields(nested) if isinstance(nested, dict) else call
    name = function.take_text("name")
    if not name:
        raise InputError("has a tool call with no function name")
    # Requests carry the arguments as a string. Engines parse it, since templates expect a mapping.
    arguments = decoded(function.take("arguments", "args") or {}, "arguments") or {}
    identity = {"id": call.take_text("id")} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _is_data(content: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, and not a list of parts."""
    items = content if isinstance(content, list) else [content]
    return isinstance(content, list | dict) and not all(
        isinstance(one, dict) and ("type" in one or set(one) == {"text"}) for one in items
    )


def _add_part(message: Message, value: Any, omissions: Omissions) -> None:
    part = Fields(value if isinstance(value, dict) else {"text": value})
    kind = part.take_text("type").lower()
    if kind in ("thinking", "reasoning") or part.take("thought") is True:
        message.reasoning += part.take_text("thinking", "reasoning", "text")
    elif call := part.take("functioncall", "function_call"):
        message.tool_calls.append(_tool_call(call))
    elif text := part.take_text("text", "refusal"):
        message.texts.append(text)
    elif description := "" if kind.endswith("text") else kind or _describe_untyped(part):
        medium = medium_of(description)
        omissions.add(medium or Omission.PART, "" if medium else f'"{description[:40]}"')


def _describe_untyped(part: Fields) -> str:
    """Its MIME type, or else its first key."""
    data = part.take("inlinedata", "inline_data", "filedata", "file_data")
    if isinstance(data, dict):
        return Fields(data).take_text("mimetype", "mime_type") or "file"
    return next(iter(part.names()), "")
