"""What the manual points at exists: pages, headings, source files, make targets and extras."""

import re
import tomllib

import pytest

from tests.support.paths import ROOT

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]
FOLDERS = "bench|config|deploy|examples|frontend|ipc|scheduler|tests|workers"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each local link, as a file and an anchor."""
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.fixture(params=PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def page(request):
    return request.param


def test_links_lead_to_a_file_and_a_heading(page):
    assert [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []


def test_the_source_files_and_make_targets_that_are_named_exist(page):
    text = page.read_text()
    paths = re.findall(rf"`((?:{FOLDERS})/[\w./-]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    code = "\n".join(re.findall(r"(?s)`+(.*?)`+", text))
    assert set(re.findall(r"(?m)^make ([\w-]+)", code)) <= set(targets)


def test_no_command_asks_an_index_for_shoal(page):
    # It is not on PyPI, so anybody could put a package there under that name.
    assert re.findall(r"pip install [^`\n]*(?<![/\w])shoal\b(?!\S* @ ).*", page.read_text()) == []


def test_the_readme_leads_to_every_page():
    reached, new = set(), {README}
    while new:
        reached |= new
        new = {file for page in new for file, _ in links(page) if file in MANUAL} - reached
    assert set(MANUAL) - reached == set()


def test_the_page_on_installing_lists_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/installing.md").read_text())
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == project["optional-dependencies"].keys()
