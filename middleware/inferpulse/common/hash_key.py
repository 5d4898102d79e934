"""The key for hashes of prompts. It is random, and is never written to a file."""

import os
import secrets
from functools import cache

_VARIABLE = "_INFERPULSE_HASH_KEY"


@cache
def hash_key() -> int:
    return int(os.environ.get(_VARIABLE) or secrets.randbits(64))


def share_hash_key() -> None:
    """With the processes that this one starts, so that their hashes can be compared."""
    os.environ[_VARIABLE] = str(hash_key())
