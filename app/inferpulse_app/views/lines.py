"""Building and printing lines. All text goes through `line`, so none is markup or an escape."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import to_builtins
from rich.cells import cell_len
from rich.console import Console
from rich.text import Span, Text

from inferpulse_app.exits import printable

MAX_PART_CHARS = 2000
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(ms|s|min|h|d|[KMG]iB|W|C)\b)")
# Rich breaks at a no-break space too. This character is not printable, so no line holds it.
_NO_BREAK_MARK = "\ue000"
# Text, or text with its style.
Part = str | tuple[str, str] | Text


def line(*parts: Part, crop: bool = False) -> Text:
    """On a terminal a long line is wrapped under its own indent, unless it is to be cropped."""
    text = Text(no_wrap=crop)
    for part in parts:
        if isinstance(part, Text):
            text.append_text(part)
        else:
            content, style = (part, None) if isinstance(part, str) else part
            text.append(printable(_shorten(content, MAX_PART_CHARS)), style)
    return text


def copyable(text: Text) -> Text:
    """Left to the terminal to wrap, so that a path or a command can be copied in one piece."""
    text.overflow = "ignore"
    return text


def heading(title: str, note: str = "") -> list[Text]:
    return [line(), line((title, "bold"), (f"  {note}" if note else "", "dim"))]


def hanging_indent(label: Text, *parts: Part) -> Text:
    """A line that wraps under the end of its label."""
    text = line(label, *parts)
    text.tab_size = len(label)  # no tab gets through `line`, so this is free to carry the indent
    return text


def labelled(label: str, *parts: Part, width: int = 10) -> Text:
    return hanging_indent(line((f"{label} ".ljust(width), "dim")), *parts)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Part]], align: str) -> list[Text]:
    """`align` has `<` or `>` for each column. The last one is cropped first."""
    cells = [list(map(_cell, row)) for row in rows]
    if header is not None:
        cells.insert(0, [_cell((title, "dim")) for title in header])
    widths = [max(size for _, size, _ in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        text, spans = "", []
        for (content, size, styles), width, side in zip(row, widths, align, strict=True):
            padding = " " * (width - size)
            text += padding * (side == ">")
            spans += [span.move(len(text)) for span in styles]
            text += f"{content}{padding * (side == '<')}  "
        lines.append(Text(text.rstrip(), no_wrap=True, spans=spans))
    return lines


def _cell(part: Part) -> tuple[str, int, list[Span]]:
    """Its text, its width and its styles. A `Text` for each would make a long table slow."""
    if isinstance(part, Text):
        return part.plain, part.cell_len, part.spans
    content, style = (part, None) if isinstance(part, str) else part
    content = printable(_shorten(content, MAX_PART_CHARS))
    width = len(content) if content.isascii() else cell_len(content)
    return content, width, [Span(0, len(content), style)] if style and content else []


class Screen:
    def __init__(self) -> None:
        self.console = Console(markup=False, emoji=False, highlight=False)
        self.is_terminal = sys.stdout.isatty()
        self.can_redraw = self.is_terminal and not self.console.is_dumb_terminal

    @property
    def width(self) -> int:
        return max(self.console.width, 20) if self.is_terminal else 100

    def fit(self, lines: Iterable[Text]) -> list[Text]:
        """Nothing is cut or wrapped for a pipe, so that each fact can be found on one line."""
        if not self.is_terminal:
            return list(lines)
        width = self.width
        return [piece for text in lines for piece in self._wrap(text, width)]

    def print(self, lines: Iterable[Text]) -> None:
        # Rich would end the process by itself on a closed pipe, so it does not do the writing.
        if self.console.is_terminal:
            with self.console.capture() as capture:
                self.console.print(Text("\n").join(self.fit(lines)), soft_wrap=True)
            sys.stdout.write(capture.get())
        else:
            sys.stdout.writelines(f"{text.plain}\n" for text in lines)
        sys.stdout.flush()

    def _wrap(self, text: Text, width: int) -> list[Text]:
        if text.cell_len <= width or text.overflow == "ignore":
            return [text]
        if text.no_wrap:
            cropped = text.copy()
            cropped.truncate(width, overflow="ellipsis")
            return [cropped]
        indent = min(text.tab_size or len(text) - len(text.plain.lstrip()), width // 2)
        body = text[indent:]
        body.plain = _SPACE_BEFORE_UNIT.sub(_NO_BREAK_MARK, body.plain)
        pieces = list(body.wrap(self.console, width - indent, overflow="fold"))
        for piece in pieces:
            piece.plain = piece.plain.replace(_NO_BREAK_MARK, " ")
            piece.rstrip()
        return [line(" " * indent if n else text[:indent], p) for n, p in enumerate(pieces)]


def print_json(content: Any) -> None:
    """On one line, and in ASCII, so that it holds no escapes either."""
    sys.stdout.write(json.dumps(to_builtins(content), separators=(",", ":")) + "\n")
    sys.stdout.flush()


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
