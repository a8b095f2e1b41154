"""The manual as a whole."""

import re

import pytest
from support import ROOT

PAGES = ["../README.md", "../CONTRIBUTING.md"]
PAGES += sorted(str(each.relative_to(ROOT / "docs")) for each in (ROOT / "docs").rglob("*.md"))
TESTS = "".join(each.read_text() for each in (ROOT / "tests").rglob("*.py"))


@pytest.mark.parametrize("page", PAGES)
def test_every_snippet_is_read_by_a_test(page):
    """Those tests unpack a page's blocks, so that one more fails them. Plain text is output."""
    languages = set(re.findall(r"^```(\w+)", (ROOT / "docs" / page).read_text(), re.MULTILINE))
    job = page.removeprefix("jobs/").removesuffix(".md")
    for language in languages - {"text"}:
        readers = f'snippets("{page}", "{language}")', f'options_of_job("{job}"'
        assert any(each in TESTS for each in readers), f"no test reads {page}'s {language}"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    path = ROOT / "docs" / page
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
