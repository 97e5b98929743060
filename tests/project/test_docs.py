"""The Python examples in the documentation run, and its links lead somewhere."""

import re

import jax
import pytest

from tests.support.internals import store
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(native, monkeypatch, tmp_path, page):
    monkeypatch.setattr(store, "_folder", lambda: tmp_path)
    names = {}
    exec("\n".join(examples(page)), names)
    jax.block_until_ready([x for x in names.values() if isinstance(x, jax.Array)])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w ]", "", text).lower().replace(" ", "-") for text in headings
            ]
