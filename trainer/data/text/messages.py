"""Brings a chat, in any of its usual forms, into the one that chat templates take."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.data.broken import BrokenRecord
from trainer.data.text.fields import Record, field, is_empty

# What a record may hold beside its messages.
CHAT_FIELDS = ("system", "tools", "documents", "chat_template_kwargs")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{role: role for role in ("ipython", "environment")},
    # ShareGPT's, and LLaMA-Factory's additions to them.
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
# Whether to learn a message, as OpenAI's format and axolotl say it. torchtune says `masked`.
_LEARN_KEYS = ("weight", "train", "training")
_PARTLY_LEARNT = ("train_detail", "training_detail", "train_details")


@dataclass(frozen=True)
class Chat:
    """Messages, which of them to learn, and the template's other arguments."""

    messages: list[Record]
    learn: list[bool]
    options: Record


class Arguments(dict[str, Any]):
    """A tool call's arguments, with the JSON `text` that they came as."""

    def __init__(self, values: Record, text: str) -> None:
        super().__init__(values)
        self.text = text


def with_arguments(message: Record, change: Callable[[Any], Any]) -> Record:
    """`message` with `change` applied to the arguments of each of its tool calls."""

    def changed(call: Record) -> Record:
        if isinstance(call.get("function"), dict):
            return call | {"function": changed(call["function"])}
        return call | {"arguments": change(call.get("arguments", {}))}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(changed, calls))} if calls else message


def chat_of(record: Record, context: list[Any], turns: list[Any]) -> Chat:
    """Builds a `Chat` of the messages in `context` and then `turns`, and the record's options.

    Only the assistant's messages in `turns` are learnt.
    """
    marked = [_message(message) for message in (*context, *turns)]
    messages = [message for message, _ in marked]
    learn = [mark and number >= max(1, len(context)) for number, (_, mark) in enumerate(marked)]
    if not is_empty(record.get("system")):
        system = {"role": "system", "content": field(record, "system", str)}
        if not messages or messages[0]["role"] != "system":
            messages = [system, *messages]
            learn = [False, *learn]
        elif messages[0]["content"] != system["content"]:
            raise BrokenRecord("the field system and the first message give two system prompts")
    if not any(learn):
        raise BrokenRecord("no message is an answer of the role assistant that is to be learnt")
    options = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict)
    for name in ("tools", "documents"):
        if listed := _parsed(record.get(name) or [], name, list):
            options = options | {name: listed}
    return Chat(messages, learn, options)


def _message(given: Any) -> tuple[Record, bool]:
    """Brings one message into the usual form, and returns it with whether it is to be learnt."""
    if not isinstance(given, dict):
        raise BrokenRecord("a message has no role")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    if not isinstance(role, str):
        raise BrokenRecord("a message has no role")
    if role.lower() not in _ROLES:
        raise BrokenRecord(f"the role {role} is not known; use system, user, assistant or tool")
    role = _ROLES[role.lower()]
    if call := message.pop("function_call", None):  # OpenAI's older form.
        message["tool_calls"] = [{"type": "function", "function": call}]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _call(tool_call) for tool_call in _parsed(calls, "tool_calls", list)
        ]
    default = "" if calls or call else None  # Only a message with tool calls may lack content.
    content = message.pop("content" if "content" in message else "value", default)
    learn = _is_learnt(message, role)
    return {"role": role, "content": _text(content)} | message, learn


def _is_learnt(message: Record, role: str) -> bool:
    """Whether a message is to be learnt. It removes the keys that say so from `message`."""
    for name in _PARTLY_LEARNT:
        if message.pop(name, None):
            raise BrokenRecord(
                f"{name} is not supported; give such records as input_ids and labels"
            )
    marks = {name: message.pop(name) for name in _LEARN_KEYS if name in message}
    if "masked" in message:
        marks["masked"] = not message.pop("masked")
    for name, value in marks.items():
        if value not in (0, 1):
            raise BrokenRecord(f"a message's {name} is {value!r}, and only 0 and 1 are supported")
        if value and role != "assistant":
            raise BrokenRecord(
                f"{name} asks to learn a message of {role}, and only answers are learnt"
            )
    return role == "assistant" and all(marks.values())


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise BrokenRecord("a message's content is not text")
    for part in content:
        if part.get("type") not in ("text", "input_text", "output_text"):
            raise BrokenRecord(
                f"a message has a part of the type {part.get('type')}; only text is read"
            )
    return "".join(field(part, "text" if "text" in part else "content", str) for part in content)


def _call(call: Any) -> Record:
    """Parses a tool call's arguments.

    OpenAI gives them as JSON text, which a template would put in quotes once more.
    """
    if not isinstance(call, dict):
        raise BrokenRecord("a tool call is not an object")
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        arguments = _parsed(function["arguments"] or "{}", "a tool call's arguments", dict)
        return call | {
            "function": function | {"arguments": Arguments(arguments, function["arguments"])}
        }
    return call


def _parsed(value: Any, name: str, kind: type) -> Any:
    """Returns `value` as a `kind`, parsing JSON text, in which tables often hold nested values."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BrokenRecord(f"{name} is not valid JSON") from None
    if not isinstance(value, kind):
        raise BrokenRecord(f"{name} is not {'a list' if kind is list else 'an object'}")
    return value


def without_nulls(value: Any) -> Any:
    """A copy of `value` without the keys whose value is null, at any depth."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value
