"""The file of released facts: sorted, one a line."""

ADD_SWITCH = "ADD_TO_PUBLIC_API"
ADD_COMMAND = f"{ADD_SWITCH}=1 .venv/bin/pytest tests/public_api"


def read(path):
    return set(path.read_text().splitlines())


def add(path, documented):
    """Never removes a line, so that it cannot be used to hide a break."""
    path.write_text("".join(f"{line}\n" for line in sorted(read(path) | documented)))


def differences(path, true, documented):
    """What to tell the developer, or nothing. A name that leaves the docs must still work."""
    released, lines = read(path), []
    if removed := sorted(released - true):
        lines.append(
            "BROKEN: restore this. If users gain from the break, give the step in CHANGELOG.md "
            "and delete the line:"
        )
        lines += [f"- {line}" for line in removed]
    if added := sorted(documented - released):
        lines.append(f"NEW: the docs show this. If it is meant to be public, run `{ADD_COMMAND}`:")
        lines += [f"+ {line}" for line in added]
    return "\n".join(lines)
