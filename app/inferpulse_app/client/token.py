"""Finding the admin token. It is never created here."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferpulse.common.secret_files import TOKEN_FILE
from inferpulse_app.client.address import Address
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.local_settings import setting, state_folders

MAX_TOKEN_CHARS = 4096
TOKEN_HINT = "Set INFERPULSE_ADMIN_TOKEN or pass --token-file"


class Token(NamedTuple):
    secret: str
    source: str


class TokenFinder:
    def __init__(self, token_file: Path | None) -> None:
        self._explicit: Token | None = None
        self._folders: list[Path] = []
        if token_file is not None:
            self._explicit = _read(token_file)
        elif (configured := setting("admin_token")) is not None:
            self._explicit = Token(configured, "INFERPULSE_ADMIN_TOKEN")
        else:
            self._folders = state_folders()

    def for_node(self, address: Address) -> Token | None:
        """The generated one is read anew each time: a node may start after we did."""
        if address.is_loopback:
            for folder in self._folders:
                with suppress(CommandError):
                    return _read(folder / TOKEN_FILE)
        return self._explicit

    def explain_unauthorized(self, address: Address) -> str:
        if (token := self.for_node(address)) is not None:
            return f"refused the admin token from {token.source}. {TOKEN_HINT} with its own."
        if not address.is_loopback:
            kept = "the generated one is sent only to localhost and loopback addresses"
            return f"needs its admin token; {kept}. {TOKEN_HINT}."
        places = " or ".join(map(str, self._folders)) or "a state folder"
        return f"needs its admin token, and none can be read in {places}. {TOKEN_HINT}."


def _read(path: Path) -> Token:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            secret = file.read(MAX_TOKEN_CHARS + 1).strip()
    except OSError as error:
        raise CommandError(Exit.NO_ACCESS, f"Cannot read {path}: {error.strerror}.") from None
    if not re.fullmatch(r"[!-~]+", secret) or len(secret) > MAX_TOKEN_CHARS:
        message = f"{path} must hold only the token: one word of printable ASCII."
        raise CommandError(Exit.NO_ACCESS, message)
    return Token(secret, str(path))
