"""No code block goes untested, and no link leads nowhere."""

import collections
import importlib
import re
import tomllib
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from packaging.requirements import Requirement

from tests.docs import pages
from tests.docs.shell import LANGUAGES
from tests.support.servers import ROOT


@pages.covers("@serve.ingress", "docs/ray.md")
def test_the_ray_example_is_the_one_that_the_ray_tests_deploy(block):
    assert block.language == "python"
    assert block.page in (ROOT / "tests/ray_serve/conftest.py").read_text()


def test_every_code_block_is_covered():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.docs.{path.stem}")
    covered = {pages.find(*claim) for claim in pages.CLAIMS}
    covered.add(pages.find("docs/architecture.md", "COMPANION"))  # a diagram
    # test_commands.py takes every shell block, and fails on a program that it does not know.
    left = [b.place for b in pages.blocks() if b not in covered and b.language not in LANGUAGES]
    assert not left, "give each a test in tests/docs, with @covers"


def test_every_release_that_the_vllm_extra_takes_has_passed_the_contract():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = map(Requirement, project["optional-dependencies"]["vllm"])
    passing = r"(?m)^\| 0\.(\d+)\.\d+ \| `scheduler` \| (\d+) of \2 \| none \|$"
    passed = {int(minor) for minor, _ in re.findall(passing, (ROOT / "docs/vllm.md").read_text())}
    taken = {minor for minor in range(100) if f"0.{minor}.0" in requirement.specifier}
    assert taken <= passed
    assert f"takes 0.{min(taken)} to 0.{max(taken)}" in (ROOT / "docs/vllm.md").read_text()


def anchors_of(page):
    """As GitHub makes them."""
    seen = collections.Counter()
    for opening, inline in pairwise(pages.tokens_of(page)):
        if opening.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def leads_somewhere(page, link):
    target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
    if not (target.exists() and target.resolve().is_relative_to(ROOT.resolve())):
        return False
    return not link.fragment or unquote(link.fragment) in anchors_of(target)


@pytest.mark.parametrize("page", sorted({*pages.PAGES, *(p.name for p in ROOT.glob("*.md"))}))
def test_every_relative_link_and_anchor_exists(page):
    targets = [token.attrGet("href") or token.attrGet("src") for token in pages.inline_tokens(page)]
    links = [urlsplit(target) for target in targets if target]
    broken = [one.geturl() for one in links if not (one.scheme or leads_somewhere(page, one))]
    assert not broken
