"""The tokens with which a model has learnt to end its answers."""

import jinja2

from trainer.data.text.tokenizers import HFTokenizer, Tokenizer

_ANSWER = "The answer"
_CHAT = [
    {"role": "system", "content": "A task"},
    {"role": "user", "content": "A question"},
    {"role": "assistant", "content": _ANSWER},
]


def stop_tokens(tokenizer: Tokenizer) -> list[int]:
    """The end of text, and the added token with which the chat template closes an answer."""
    tokens = list(tokenizer.closing)
    if isinstance(tokenizer, HFTokenizer) and tokenizer.has_chat_template:
        ending = tokenizer.encode(_after_an_answer(tokenizer)).tolist()
        added = tokenizer.library.added_tokens_decoder
        tokens += [token for token in ending if token in added and str(added[token]).strip()][:1]
    return list(dict.fromkeys(tokens))


def _after_an_answer(tokenizer: HFTokenizer) -> str:
    """Some templates insist on a system message, and some refuse one."""
    for chat in (_CHAT[1:], _CHAT):
        try:
            return tokenizer.library.apply_chat_template(chat, tokenize=False).partition(_ANSWER)[2]
        except (jinja2.TemplateError, TypeError, ValueError):
            continue
    return ""  # No run can have learnt chats of text from such a template.
