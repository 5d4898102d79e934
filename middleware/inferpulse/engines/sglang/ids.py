"""How SGLang's processes name their run, and a request, to each other."""

import hashlib
import os


def run_id() -> str:
    return os.environ["SGLANG_RUN_ID"]


def request_digest(worker: str | None, rid: str) -> str:
    """A client can choose the `rid`, of any length, and two workers can have the same one."""
    text = f"{worker or ''} {rid}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()
