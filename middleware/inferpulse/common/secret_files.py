"""Generated secrets: each is one 0600 file, shared by the workers and the local tools."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from inferpulse.common.state_dir import open_state_dir, staged_file

TOKEN_FILE = "admin-token"
TENANT_SECRET_FILE = "tenant-secret"


def load_or_create_secret(state_dir: Path | None, name: str) -> tuple[str, Path]:
    """The secret and its file. Blocks; raises `OSError` with the cause."""
    folder = open_state_dir(state_dir)
    path = folder / name
    if not path.exists():
        with staged_file(folder, f"{secrets.token_urlsafe(32)}\n".encode()) as staged:
            try:
                # Unlike a rename, a link fails if another worker got there first.
                os.link(staged, path)
            except FileExistsError:
                pass
            except OSError:  # some volumes have no hard links
                staged.rename(path)
    if path.stat().st_mode & 0o077:
        with suppress(PermissionError):  # another user's, on a volume that a group shares
            path.chmod(0o600)
    secret = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not secret:
        raise OSError(f"{path} is empty; delete it to get a new one")
    return secret, path
