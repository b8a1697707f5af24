"""Adapts a conversation to a chat template, and refuses content that the template would drop.

A template does not declare what it reads, so it is probed with changed copies of the conversation.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from speculative.errors import Error, excerpt
from speculative.text.chat import Conversation, Message

Render: TypeAlias = Callable[[Conversation], str]

_READS_TEXT_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")
_PROBE = "zq9probe"  # No template writes this by itself.
_PROBE_ARGUMENTS = json.dumps({_PROBE: 0})


def fitted(chat: Conversation, source: str, render: Render) -> Conversation:
    """The conversation in the form that the template reads. `source` is the template's text."""
    if not _READS_TEXT_PARTS.search(source):
        chat = _map_messages(chat, lambda m: _with_text(m, "" if chat.is_verbatim else "\n"))
    if chat.is_verbatim:
        return chat
    if "developer" not in source:
        chat = _map_messages(
            chat, lambda m: {**m, "role": "system"} if m["role"] == "developer" else m
        )
    if any("tool_calls" in message for message in chat.messages):
        probe = _map_messages(chat, lambda m: _with_arguments(m, lambda _: _PROBE_ARGUMENTS))
        if _PROBE_ARGUMENTS not in _try_render(render, probe):  # It does not take them as text.
            chat = _map_messages(chat, lambda m: _with_arguments(m, _parsed_arguments))
    if any(map(_has_several_parts, chat.messages)):
        probe = _map_messages(
            chat, lambda m: _with_probes(m, _PROBE) if _has_several_parts(m) else m
        )
        if 2 * _PROBE in _try_render(render, probe):  # It puts nothing between two parts.
            chat = _map_messages(chat, _with_one_part)
    return chat


def require_all_read(chat: Conversation, rendered: str, render: Render) -> None:
    """Refuses a conversation if the template drops part of it. `rendered` is `render(chat)`."""
    probes = {
        number: f"{_PROBE}{number}q"
        for number, message in enumerate(chat.messages)
        if message["role"] not in ("user", "assistant") and message.get("content")
    }
    probed = [_with_probes(m, probes[n]) if n in probes else m for n, m in enumerate(chat.messages)]
    text = _try_render(render, chat.with_messages(probed)) if probes else ""
    for number, probe in probes.items():
        if text and probe not in text:
            raise Error(
                f"The model's chat template leaves out message {number + 1}, whose role is "
                f"{excerpt(chat.messages[number]['role'])}; give it another role, such as user."
            )

    without = {
        name: dataclasses.replace(chat, variables={**chat.variables, name: None})
        for name in ("tools", "documents")
        if chat.variables.get(name)
    }
    if any(message.get("tool_calls") for message in chat.messages):
        without["tool_calls"] = _map_messages(chat, lambda m: {**m, "tool_calls": None})
    for name, other in without.items():
        if _try_render(render, other) == rendered:
            raise Error(
                f"The model's chat template leaves out {name}; remove them, or use a model that "
                "takes them."
            )


def _try_render(render: Render, chat: Conversation) -> str:
    """The rendered text, or an empty one if the template fails."""
    try:
        return render(chat)
    except Error:
        return ""


def _map_messages(chat: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return chat.with_messages([change(message) for message in chat.messages])


def _has_several_parts(message: Message) -> bool:
    return not isinstance(content := message.get("content", ""), str) and len(content) > 1


def _with_text(message: Message, separator: str) -> Message:
    if isinstance(content := message.get("content", ""), str):
        return message
    return {**message, "content": separator.join(part["text"] for part in content)}


def _with_one_part(message: Message) -> Message:
    if not _has_several_parts(message):
        return message
    return {**message, "content": [{"type": "text", "text": _with_text(message, "\n")["content"]}]}


def _with_probes(message: Message, probe: str) -> Message:
    content = message["content"]
    probes = probe if isinstance(content, str) else [{**part, "text": probe} for part in content]
    return {**message, "content": probes}


def _with_arguments(message: Message, change: Callable[[str], object]) -> Message:
    """Applies `change` to each tool call's arguments, if they are text."""

    def changed(call: Any) -> Any:
        if isinstance(call, Mapping) and "function" in call:
            return {**call, "function": changed(call["function"])}
        if isinstance(call, Mapping) and isinstance(call.get("arguments"), str):
            return {**call, "arguments": change(call["arguments"])}
        return call

    if not isinstance(calls := message.get("tool_calls"), list | tuple):
        return message
    return {**message, "tool_calls": [changed(call) for call in calls]}


def _parsed_arguments(text: str) -> object:
    try:
        return json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise Error(
            f"A tool call's arguments, {excerpt(text)}, are not valid JSON; give an object."
        ) from error
