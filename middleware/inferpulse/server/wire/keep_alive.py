"""Tells a keep-alive from output, in a format that no dialect reads."""

import re

from inferpulse.server.wire.dialect import Json

_WORD = r"(?:ping|pong|keep[ _-]?alive|heart[ _-]?beat)"
_NAME = re.compile(_WORD, re.IGNORECASE)
_NAMING_KEYS = ("type", "event", "object", "status")
_TEXT_KEYS = ("text", "token", "content", "delta", "output", "response")
_SENT_PLAIN = rf'(?:\s++|:[^\n]*+\n|(?:data|event):|\{{\}}|[\["<]?{_WORD}[\]">]?|"")*+'

# Blank, SSE comments, an empty object, or one of the usual words.
is_keep_alive_text = re.compile(_SENT_PLAIN.encode(), re.IGNORECASE).fullmatch
is_keep_alive_event = re.compile(_WORD.encode(), re.IGNORECASE).fullmatch


def holds_text(message: Json) -> bool:
    """Under one of the names that a hand-written server usually gives its output."""
    texts = (message.get(key) for key in _TEXT_KEYS)
    has_text = any(isinstance(text, str) and text for text in texts)
    return has_text and "error" not in message and not is_keep_alive_message(message)


def is_keep_alive_message(message: Json) -> bool:
    """It is named as one, its text is empty, or it holds nothing at all."""
    names = (*map(message.get, _NAMING_KEYS), next(iter(message), None))
    if any(isinstance(name, str) and _NAME.fullmatch(name) for name in names):
        return True
    texts = [message[key] for key in _TEXT_KEYS if key in message]
    if "" in texts and not any(texts):
        return True
    return all(value in (None, "", [], {}) for value in message.values())
