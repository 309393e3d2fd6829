"""Renders a chat as an engine does, and finds what the model's template leaves out of it."""

import inspect
import json
import re
from dataclasses import replace
from typing import Any

from kvq_plugin.errors import InputError
from kvq_plugin.sources.data.messages import Message
from kvq_plugin.sources.data.omissions import Omission, Omissions
from kvq_plugin.sources.data.records import Chat

_MARK = "kvqmark{}x"
_MARKS = re.compile(_MARK.format("[0-9]+"))


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template or "")
        # A record's options are variables of the template. They must not override the call's own.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved -= {"documents"}
        self._takes_strings = self._renders_content(_MARK.format(0))
        self._takes_parts = self._renders_content(_parts([_MARK.format(0)]))

    def render(self, chat: Chat) -> str:
        if not self._source:
            return _as_plain_text(chat)
        messages = chat.messages
        if not re.search("[\"']developer[\"']", self._source):
            messages = _developer_as_system(messages)
        options = {k: v for k, v in chat.template_options.items() if k not in self._reserved}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(self._as_mapping, messages)),
                    tools=chat.tools or None,
                    add_generation_prompt=chat.adds_generation_prompt,
                    continue_final_message=chat.continues_final_message,
                    tokenize=False,
                    **options,
                )
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(f"is refused by the model's chat template: {error}") from error

    def count_dropped(self, chat: Chat, omissions: Omissions) -> None:
        """Renders again with a marker in each field, since templates escape and trim the text."""
        if not self._source:
            omissions.add(Omission.TEMPLATE)
            return
        marked = _MarkedChat(chat)
        try:
            shown = set(_MARKS.findall(self.render(marked.chat)))
        except InputError:
            omissions.add(Omission.UNCHECKED)
            return
        for mark, (kind, example) in marked.fields.items():
            if mark not in shown:
                omissions.add(kind, example)

    def _as_mapping(self, message: Message) -> dict[str, Any]:
        has_parts = self._takes_parts and len(message.texts) > 1 and message.role != "tool"
        needs_parts = self._takes_parts and not self._takes_strings
        content = _parts(message.texts) if has_parts or needs_parts else "\n".join(message.texts)
        mapping: dict[str, Any] = {"role": message.role, "content": content, **message.labels}
        if message.tool_calls:
            mapping["tool_calls"] = message.tool_calls
        if message.reasoning:
            # Each family of templates has its own name for it.
            names = ["reasoning", "reasoning_content"]
            names += [] if "reasoning_content" in self._source else ["thinking"]
            mapping |= dict.fromkeys(names, message.reasoning)
        return mapping

    def _renders_content(self, content: str | list[dict[str, str]]) -> bool:
        try:
            messages = [{"role": "user", "content": content}]
            rendered = self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # A template can raise anything.
            return False
        # A template that expects a string prints a list's repr.
        return bool(re.search(f"(?<!['\"]){_MARK.format(0)}", rendered))


class _MarkedChat:
    def __init__(self, chat: Chat) -> None:
        self.fields: dict[str, tuple[Omission, str]] = {}
        messages = list(map(self._message, chat.messages))
        self.chat = replace(chat, messages=messages, tools=list(map(self._tool, chat.tools)))

    def _mark(self, kind: Omission, example: str = "") -> str:
        mark = _MARK.format(len(self.fields))
        self.fields[mark] = (kind, example)
        return mark

    def _message(self, message: Message) -> Message:
        texts = list(message.texts)
        if texts:
            texts[-1] += self._mark(Omission.MESSAGE, f'role "{message.role[:40]}"')
            if message.role == "assistant" and re.search(r"<think>\s*[^\s<]", texts[0]):
                texts[0] = texts[0].replace(
                    "<think>", f"<think>{self._mark(Omission.REASONING)}", 1
                )
        return replace(
            message,
            texts=texts,
            reasoning=message.reasoning and message.reasoning + self._mark(Omission.REASONING),
            tool_calls=list(map(self._call, message.tool_calls)),
        )

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        # Some templates show a call's id in place of its name, but all show the arguments.
        arguments = {"mark": self._mark(Omission.TOOL_CALL)}
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function")
        if not isinstance(function, dict):
            return tool | {"description": self._mark(Omission.TOOL)}
        return tool | {"function": function | {"name": self._mark(Omission.TOOL)}}


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """As vLLM does for a template that does not know the role: one system message, first."""
    if not any(one.role == "developer" for one in messages):
        return messages
    roles = ("system", "developer")
    system = "\n\n".join("\n".join(one.texts) for one in messages if one.role in roles)
    return [Message("system", [system]), *(one for one in messages if one.role not in roles)]


def _as_plain_text(chat: Chat) -> str:
    def as_json(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str)

    turns = [f"Tools: {as_json(chat.tools)}"] if chat.tools else []
    for one in chat.messages:
        lines = [one.reasoning, *one.texts, *(as_json(call["function"]) for call in one.tool_calls)]
        turns.append(f"{one.role.capitalize()}: " + "\n".join(filter(None, lines)))
    return "\n\n".join(turns)
