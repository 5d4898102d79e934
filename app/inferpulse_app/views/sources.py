"""The foot of a page: which nodes or files it is from, and what it leaves out."""

import shlex
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from inferpulse.companion.store.query.selection import Selection
from inferpulse_app.client.address import parse_address
from inferpulse_app.exits import print_error
from inferpulse_app.records.files import holds_history
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.opening import Location
from inferpulse_app.views import values
from inferpulse_app.views.lines import Screen, copyable, labelled, line

MAX_NAMES = 20


def source_lines(
    group: SourceGroup,
    wanted: Selection | None = None,
    names: Iterable[str | None] = (),
    totals: Totals | None = None,
) -> Iterator[Text]:
    """`names` are of the nodes whose requests the page covers."""
    if wanted is not None and wanted.has_range:
        yield from _range_lines(wanted, totals)
    for one in group.replicas:
        if one.failure is not None:
            yield labelled("Node", one.title, (" is left out, so this is partial", "bold yellow"))
        elif not one.client.keeps_history:
            yield labelled(
                "Node", one.title, (" keeps no history, only what is in memory", "yellow")
            )
        else:
            yield labelled("Node", one.title)
    asked = {text for one in group.replicas for text in (one.label, one.name)}
    if others := sorted({name for name in names if name} - asked):
        ended = (
            ", which ran earlier on the same state folder"
            if group.replicas and not group.saved
            else ""
        )
        yield labelled("Node", names_text(others), ended)
    for source in group.saved:
        for path in source.paths:
            is_bare = source.title == "History" and not holds_history(path)
            note = " has only incidents" if is_bare else ""
            yield copyable(labelled(source.title, str(path), (note, "yellow")))
    if group.problems:
        yield labelled("Partial", ("some records could not be read", "bold yellow"))


def _range_lines(wanted: Selection, totals: Totals | None) -> Iterator[Text]:
    ends = (("from", wanted.since), ("until", wanted.until))
    given = (f"{word} {values.date_and_time(at)}" for word, at in ends if at is not None)
    yield labelled("Range", " ".join(given))
    if totals is not None and (totals.oldest_at or 0) > (wanted.since or 0):
        oldest = values.date_and_time(totals.oldest_at)
        yield labelled("", f"the oldest request kept is from {oldest}")
    if totals is not None and totals.expired:
        gone = f"only the usage is kept of at least {values.pluralize(totals.expired, 'request')}"
        yield labelled("Partial", (gone, "bold yellow"))


def names_text(names: Sequence[str]) -> str:
    more = f", and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def print_page(lines: list[Text], footer: Iterable[Text], if_empty: str = "") -> None:
    """With nothing to show, stdout has one sentence, and stderr says where we looked."""
    foot = list(footer)
    Screen().print([*lines, line(), *foot] if lines and foot else lines or [line(if_empty)])
    if foot and not lines:
        print_error("; ".join(" ".join(text.plain.split()) for text in foot) + ".")


def explain_hint(location: Location) -> Iterator[Text]:
    words = [word for path in location.files for word in ("--file", str(path))]
    # Parsed and printed again, since a token may have been pasted with one.
    words += [word for url in location.urls for word in ("--url", parse_address(url).label)]
    words += ["--token-file", str(location.token_file)] if location.token_file else []
    yield line()
    yield copyable(line((f"For a waterfall: inferpulse explain ID {shlex.join(words)}", "dim")))
