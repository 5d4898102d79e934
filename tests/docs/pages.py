"""The manual's pages, and which test covers which of their code blocks."""

import functools
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt

from tests.support.servers import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# Filled as the test modules are imported.
CLAIMS = set()


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    @property
    def place(self):
        return f"{self.page}:{self.line}"

    def execute(self, **names):
        """Runs it with the names that it assumes, and returns all its names."""
        # Padded, so that a traceback points into the page.
        exec(compile("\n" * self.line + self.text, ROOT / self.page, "exec"), names)
        return names


@functools.cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def blocks():
    return [
        Block(page, token.map[0] + 1, token.info.strip(), token.content)
        for page in PAGES
        for token in tokens_of(page)
        if token.type in ("fence", "code_block")
    ]


def find(page, text):
    found = [block for block in blocks() if block.page == page and text in block.text]
    assert len(found) == 1, f"{len(found)} code blocks of {page} hold {text!r}, and one must"
    return found[0]


def covers(text, *pages):
    """Gives the test, as `block`, the code block of each page that holds `text`."""
    claims = [(page, text) for page in pages]
    CLAIMS.update(claims)
    return pytest.mark.parametrize("block", claims, ids=pages, indirect=True)
