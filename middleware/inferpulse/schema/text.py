"""Making a client's or an engine's text safe to keep."""

import hashlib

MAX_TEXT_LENGTH = 128
_DIGEST_LENGTH = 16


def clean_text(value: object) -> str | None:
    """Cap a string and replace what a terminal or an encoder would trip on. Else `None`."""
    if not isinstance(value, str) or not value:
        return None
    text = value[:MAX_TEXT_LENGTH]
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else "\ufffd" for char in text)


def decode_header(value: bytes) -> str:
    """UTF-8, or else HTTP's older Latin-1, which has a character for every byte."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def kept_forms(any_id: str) -> set[str]:
    """An id as it may have been kept."""
    return {any_id, clean_text(any_id) or any_id}


def clean_name(name: str) -> str | None:
    """As `clean_text`, but two names never become one: a name that had to be changed ends in a
    digest of the original."""
    if (text := clean_text(name)) is None or text == name:
        return text
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return f"{text[: MAX_TEXT_LENGTH - _DIGEST_LENGTH - 1]}~{digest}"
