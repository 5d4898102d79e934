"""Making a client's or an engine's text safe to keep."""

MAX_TEXT_LENGTH = 128


def clean_text(value: object) -> str | None:
    """Cap a string and replace what a terminal or an encoder would trip on. Else `None`."""
    if not isinstance(value, str) or not value:
        return None
    text = value[:MAX_TEXT_LENGTH]
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
