"""Writes a chat out with the tokenizer's template, and finds its answers in the result."""

from dataclasses import replace
from os.path import commonprefix
from typing import Any

import jinja2

from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.text.documents import Document
from trainer.data.text.fields import segments
from trainer.data.text.messages import Chat, with_arguments
from trainer.data.text.tokenizers import Tokenizer
from trainer.utils.errors import InputError

# A private-use character. It is appended to a text to see where the template puts that text.
_MARK = "\U000f0001"


class ChatWriter:
    """Makes documents of one file's chats. What the template leaves out is refused or reported."""

    def __init__(self, tokenizer: Tokenizer, skip_report: SkipReport) -> None:
        self.tokenizer = tokenizer
        self.skip_report = skip_report
        # The roles, keys and options that are known to be written, or have been reported.
        self._checked: set[str] = set()

    def document(self, chat: Chat) -> Document:
        """Renders a chat up to its last learnt answer, and marks the answers as the targets."""
        answers = [number for number, learn in enumerate(chat.learn) if learn]
        chat = replace(chat, messages=chat.messages[: max(answers) + 1])
        try:
            chat, rendered = self._render_whole(chat)
            self._check_nothing_dropped(chat, rendered)
            document = []
            done = 0
            for number in answers:
                start, stop = self._find_answer(chat, number, rendered, done)
                document += [
                    *segments(rendered[done:start], False),
                    *segments(rendered[start:stop], True),
                ]
                done = stop
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BrokenRecord(f"the chat template refuses it: {error}") from None
        return document

    def _render_whole(self, chat: Chat) -> tuple[Chat, str]:
        """Renders the chat, and returns it in the form that the template took, with the text.

        Most templates take a tool call's arguments as an object, and some only as text.
        """
        try:
            return chat, self._render(chat)
        except TypeError:
            as_text = [
                with_arguments(message, lambda given: getattr(given, "text", given))
                for message in chat.messages
            ]
            chat = replace(chat, messages=as_text)
            return chat, self._render(chat)

    def _render(self, chat: Chat, upto: int | None = None, answer_next: bool = False) -> str:
        return self.tokenizer.chat(chat.messages[:upto], answer_next, chat.options)

    def _check_nothing_dropped(self, chat: Chat, rendered: str) -> None:
        """Refuses or reports whatever the template leaves out of the chat.

        It changes one thing at a time, and looks whether the text changes too.
        """
        for name in chat.options.keys() - self._checked:
            others = {key: value for key, value in chat.options.items() if key != name}
            if self._render(replace(chat, options=others)) == rendered:
                if name in ("tools", "documents"):
                    raise BrokenRecord(
                        f"the chat template leaves out {name}; use one that takes them"
                    )
                self.skip_report.ignore(f"the template option {name}")
            self._checked.add(name)
        for number, message in enumerate(chat.messages):
            role = message["role"]
            calls = message.get("tool_calls", [])
            # Many templates take a system message only at the start.
            kind = f"{'a later' if number else 'a first'} message of the role {role}"
            if kind not in self._checked and not calls:
                if _MARK not in self._render_marked(chat, number, rendered) and role != "assistant":
                    raise BrokenRecord(f"the chat template leaves out {kind}")
                self._checked.add(kind)
            if len(calls) > 1 and "several calls" not in self._checked:
                one_call_fewer = message | {"tool_calls": calls[:-1]}
                if self._render_replacing(chat, number, one_call_fewer) == rendered:
                    raise BrokenRecord(
                        "the chat template writes only one of a message's tool calls"
                    )
                self._checked.add("several calls")
            for key in message.keys() - {"role", "content"} - self._checked:
                bare = {name: value for name, value in message.items() if name != key}
                if self._render_replacing(chat, number, bare) == rendered:
                    if key == "tool_calls":
                        raise BrokenRecord(
                            "the chat template leaves out tool_calls; use one that has them"
                        )
                    self.skip_report.ignore(f"the message key {key}")
                self._checked.add(key)

    def _render_replacing(self, chat: Chat, number: int, message: dict[str, Any]) -> str | None:
        """The text with one message replaced, or None if the template cannot do without it."""
        messages = [*chat.messages[:number], message, *chat.messages[number + 1 :]]
        try:
            return self._render(replace(chat, messages=messages))
        except (jinja2.TemplateError, TypeError, ValueError):
            return None

    def _render_marked(self, chat: Chat, number: int, rendered: str) -> str:
        """The text with a mark at the end of one message: of its tool calls, or its content."""
        message = chat.messages[number]
        if calls := message.get("tool_calls"):
            last = with_arguments({"tool_calls": calls[-1:]}, _with_mark)["tool_calls"]
            message = message | {"tool_calls": calls[:-1] + last}
        else:
            message = message | {"content": message["content"] + _MARK}
        text = self._render_replacing(chat, number, message) or rendered
        # A template may write a tool's result as JSON in ASCII.
        return text.replace("\\udb80\\udc01", _MARK)

    def _find_answer(self, chat: Chat, number: int, rendered: str, done: int) -> tuple[int, int]:
        """The span of one answer in the rendered chat.

        It runs from where the model would begin to write through the token that ends its turn.
        """
        before = self._render(chat, number, answer_next=True)
        upto = self._render(chat, number + 1)
        if rendered.startswith(upto) and upto.startswith(before):
            return len(before), len(upto)
        # The template writes a turn in another way once more turns follow it.
        marked = self._render_marked(chat, number, rendered)
        end = _common_prefix_length(rendered, marked) if _MARK in marked else -1
        marked_prompt = self._render_marked(chat, number - 1, rendered)
        prompt_end = max(done, _common_prefix_length(rendered, marked_prompt))
        start = _common_prefix_length(rendered, before)
        if not prompt_end <= start <= end:  # It has rewritten an earlier turn too.
            header = before[_common_prefix_length(before, self._render(chat, number)) :]
            place = rendered.find(header, prompt_end, end) if header else -1
            visible = chat.messages[number]["content"].rpartition("</think>")[2].strip()
            fallback = rendered.rfind(visible, done, end) if visible else -1
            start = place + len(header) if place >= 0 else fallback
        if min(start, end) < 0:
            raise BrokenRecord("the chat template rewrites an answer, so its place is not known")
        stop = len(rendered) if upto == rendered else self.tokenizer.end_of_turn(rendered, end)
        return start, stop


def question(tokenizer: Tokenizer, text: str) -> str:
    """`text` as a user's only message, up to where the model begins its answer."""

    def render(words: str, as_parts: bool) -> str:
        content = [{"type": "text", "text": words}] if as_parts else words
        return tokenizer.chat([{"role": "user", "content": content}], True, {})

    reason = "it leaves the text out"
    # The template of a model that also sees may read only a list of parts.
    for as_parts in (False, True):
        try:
            if _MARK in render(_MARK, as_parts):
                return render(text, as_parts)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            reason = str(error)
    raise InputError(
        f"the chat template refuses a user's message by itself ({reason}); "
        "give a prompt that is written out in the template already"
    )


def _with_mark(arguments: Any) -> Any:
    return arguments | {_MARK: 0} if isinstance(arguments, dict) else f"{arguments}{_MARK}"


def _common_prefix_length(text: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    return len(commonprefix([text, other]))  # noqa: RUF071
