"""The setting `alert_url`: webhooks, and the addresses that Apprise takes."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from pydantic import SecretStr
from yarl import URL

from inferpulse.parsing.values import is_none

_SCHEME = r"[A-Za-z][\w+.-]*://"
# An address can hold commas, so one ends only where the next begins.
_BETWEEN = re.compile(rf"""["']?[,\s]+["']?(?={_SCHEME})""")


def parse_alert_urls(value: object) -> tuple[SecretStr, ...]:
    if is_none(value):
        return ()
    if isinstance(value, str | SecretStr) or not isinstance(value, Iterable):
        text = _text_of(value)
        text = text[1:].removesuffix("]") if text.startswith("[") else text
        value = _BETWEEN.split(text.strip("\"', \t\r\n")) if text.strip() else ()
    urls = dict.fromkeys(map(_text_of, value))
    for place, url in enumerate(urls, 1):
        if problem := _problem_with(url):
            raise ValueError(f"URLs, but number {place} {problem}")
    return tuple(map(SecretStr, urls))


def is_webhook(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def open_apprise(url: str) -> Any:
    """It is false if Apprise does not take that address."""
    import apprise

    logging.getLogger("apprise").propagate = False  # its records can quote the address
    return apprise.Apprise(url)


def _text_of(value: object) -> str:
    return (value.get_secret_value() if isinstance(value, SecretStr) else str(value)).strip()


def _problem_with(url: str) -> str | None:
    if not re.match(_SCHEME, url):
        return "does not begin with a scheme, such as https://"
    try:
        if is_webhook(url):
            return None if URL(url).host and not re.search(r"\s", url) else "is not valid"
        return None if open_apprise(url) else "is not one that Apprise takes"
    except ValueError:
        return "is not valid"
    except ImportError:
        return "is not HTTP, and needs the extra `alerts` (Apprise)"
