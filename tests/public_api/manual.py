"""The names that the user docs show, in code spans and code blocks."""

import functools
import re

from tests.docs import pages

FOR_CONTRIBUTORS = ("docs/architecture.md", "docs/benchmarks.md")
# A name, or a flag with its dashes.
_NAME = re.compile(r"(?<![\w-])--?[a-z][\w-]*|\w+")


@functools.cache
def _names_by_page():
    return [
        {
            name
            for token in (*pages.tokens_of(page), *pages.inline_tokens(page))
            if token.type in ("fence", "code_inline")
            for name in _NAME.findall(token.content)
        }
        for page in pages.PAGES
        if page not in FOR_CONTRIBUTORS
    ]


def documented(facts):
    """Each fact is a line, and then the names that it needs. One page must show them all."""
    return {
        line
        for line, *needed in facts
        if any(shown.issuperset(_NAME.findall(" ".join(needed))) for shown in _names_by_page())
    }
