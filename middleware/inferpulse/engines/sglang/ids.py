"""How SGLang's processes speak of their run and of a request, and what we make of that."""

import hashlib
import os
from typing import Any

from inferpulse.engines.detached.events import RUN_VARIABLE


def run_id() -> str:
    return os.environ.get(RUN_VARIABLE) or os.environ["SGLANG_RUN_ID"]


def request_digest(worker: str | None, rid: str) -> str:
    """A client can choose the `rid`, of any length, and two workers can have the same one."""
    text = f"{worker or ''} {rid}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def place_in_queue(priority: int | None, sign: int) -> int | None:
    """A lower one goes first, and a request with no priority last. `None` if there is no `sign`."""
    return None if not sign else 2**63 if priority is None else priority * sign


def finish_reason(ending: dict[str, Any], stop_token_ids: Any) -> str | None:
    """In the words of `Request.finished`."""
    reason, matched = ending.get("type"), ending.get("matched")
    if reason == "abort":
        status = ending.get("status_code") or 0
        return "error" if status >= 500 and status != 503 else "abort"
    if reason == "stop" and isinstance(matched, str):
        return "stop_string"
    if reason == "stop" and isinstance(matched, int):
        return "stop_token" if matched in (stop_token_ids or ()) else "eos"
    return reason
