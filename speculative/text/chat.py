"""A conversation, checked and ready for a chat template."""

import bisect
import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from speculative.errors import Error, excerpt
from speculative.options import Options, request_settings

Message: TypeAlias = Mapping[str, Any]
# One message from the user, a list of messages, or such a list in `messages` beside its `tools`.
ChatInput: TypeAlias = str | Sequence[Message] | Mapping[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_SYSTEM_ROLES = ("system", "developer")


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: Mapping[str, Any]  # For the template, such as `tools`.
    is_verbatim: bool = False  # If set, it is not adapted to the template, as in input version 1.

    @classmethod
    def parse(cls, given: ChatInput, variables: Mapping[str, Any] | None = None) -> Self:
        """An input's own variables, such as its `tools`, override those in `variables`."""
        variables = dict(variables or {})
        system = None
        if isinstance(given, Mapping):
            variables |= _variables_of(given)
            system = given.get("system") or given.get("instructions")
            given = given.get("messages", ())
        if isinstance(tools := variables.get("tools"), str):  # As many data sets store them.
            try:
                variables["tools"] = json.loads(tools)
            except ValueError as error:
                raise Error("tools is text, and not valid JSON; give a list of tools.") from error
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(messages, list | tuple) or not messages:
            raise Error(f"A chat input is a text or a list of messages; give one like {_EXAMPLE}.")
        checked = [_checked(message, number) for number, message in enumerate(messages, 1)]
        if system and checked[0].get("content") != system:  # Some data sets have it in both places.
            checked.insert(0, _checked({"role": "system", "content": system}, 1))
        return cls(checked, variables)

    @property
    def is_continued(self) -> bool:
        """Whether the output continues the last message, as in transformers' pipeline."""
        is_assistant = self.messages[-1]["role"] == "assistant" and "content" in self.messages[-1]
        by_default = is_assistant and not self.variables.get("add_generation_prompt")
        return bool(self.variables.get("continue_final_message", by_default))

    def without_answer(self) -> Self:
        """Drops the assistant's final messages, unless `continue_final_message` is set."""
        messages = list(self.messages)
        is_prefilled = self.variables.get("continue_final_message")
        while not is_prefilled and len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return self.with_messages(messages)

    def with_messages(self, messages: list[Message]) -> Self:
        return dataclasses.replace(self, messages=messages)


def is_conversation(given: object) -> bool:
    if isinstance(given, Mapping):
        return "messages" in given
    return isinstance(given, list | tuple) and any(isinstance(m, Mapping) for m in given)


def as_question(given: Any, options: Options) -> Any:
    """Removes a chat's final answer, which data sets include, so that the target writes its own."""
    if not (options.chat and is_conversation(given)):
        return given
    return Conversation.parse(given, options.chat_template_kwargs).without_answer()


def truncate_conversation(
    chat: Conversation, encode: Callable[[Conversation], list[int]], limit: int
) -> list[int]:
    """Drops the oldest turns, and then the start of the user's last message.

    The system message and any later replies stay, as does all that the template writes around them.
    """
    roles = [message["role"] for message in chat.messages]
    first_turn = next((i for i, role in enumerate(roles) if role not in _SYSTEM_ROLES), 0)
    system = chat.messages[:first_turn]
    starts = [i for i, role in enumerate(roles) if role == "user"] or [first_turn]

    def from_turn(start: int) -> list[int]:
        return encode(chat.with_messages(system + chat.messages[start:]))

    fitting = bisect.bisect_left(starts, True, key=lambda start: len(from_turn(start)) <= limit)
    if fitting < len(starts):
        return from_turn(starts[fitting])

    # Two different dummy messages are rendered in place of the user's. The tokens that they share
    # are the template's.
    later = chat.messages[starts[-1] + 1 :]
    one, other = (
        encode(chat.with_messages([*system, {"role": "user", "content": text}, *later]))
        for text in ("a", "b")
    )
    tokens = from_turn(starts[-1])
    head = common_prefix_length(tokens, one, other)
    least = head + 1 + common_prefix_length(one[::-1], other[::-1])
    if limit < least:
        raise Error(
            f"The chat template and the messages that must stay leave no room in {limit} tokens; "
            f"raise --max_input_tokens to at least {least}."
        )
    return tokens[:head] + tokens[head - limit :]


def common_prefix_length(*sequences: Sequence[int]) -> int:
    """The number of leading tokens that all the sequences share."""
    return len(os.path.commonprefix(sequences))  # type: ignore[arg-type]


def _variables_of(request: Mapping[str, Any]) -> dict[str, Any]:
    """What the template takes from the fields beside the messages."""
    if settings := request_settings.of_request(request):
        raise Error(
            f"A chat input sets {min(settings)} beside its messages; remove it, and give the "
            "input's own keywords in per_input."
        )
    own = Options(chat=True, chat_template_kwargs=request.get("chat_template_kwargs"))
    lists = {name: request[name] for name in ("tools", "documents") if request.get(name)}
    endings = ("add_generation_prompt", "continue_final_message")
    switches = {name: request[name] for name in endings if request.get(name) is not None}
    return {**(own.chat_template_kwargs or {}), **lists, **switches}


def _checked(given: object, number: int) -> Message:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {key: value for key, value in fields if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, Mapping) and part.get("type", "text") != "text" and "text" not in part:
            kind = excerpt(part["type"])
            raise Error(f"Message {number} needs text alone; leave out its part of type {kind}.")
    is_text = isinstance(content, str) or (
        isinstance(content, list | tuple) and all(map(_is_text_part, content))
    )
    if not (isinstance(message.get("role"), str) and is_text):
        raise Error(f"Message {number} needs a role and a content, both text, as in {_EXAMPLE}.")
    return message


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
