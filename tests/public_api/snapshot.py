"""The file of released facts: sorted, one a line."""

ADD_SWITCH = "ADD_TO_PUBLIC_API"
ADD_COMMAND = f"{ADD_SWITCH}=1 .venv/bin/pytest tests/public_api"


def read(path):
    return set(path.read_text().splitlines())


def add(path, facts):
    """Never removes a line, so that it cannot be used to hide a break."""
    path.write_text("".join(f"{line}\n" for line in sorted(read(path) | facts)))


def differences(path, facts):
    """What to tell the developer, or nothing."""
    released, lines = read(path), []
    if removed := sorted(released - facts):
        lines.append(
            "BROKEN: released API must keep working, and this no longer holds. Restore it:"
        )
        lines += [f"- {line}" for line in removed]
    if added := sorted(facts - released):
        lines.append(f"NEW: if this is meant to be public, for good, run `{ADD_COMMAND}`:")
        lines += [f"+ {line}" for line in added]
    return "\n".join(lines)
