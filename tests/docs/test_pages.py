"""What the manual points at exists: pages, headings, source files, make targets and extras."""

import re
import tomllib

import pytest

from tests.support.paths import ROOT

README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
GROUPS = ["start", "models", "backends", "api", "operate", "develop"]
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]
FOLDERS = "bench|config|deploy|examples|frontend|ipc|scheduler|tests|workers"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page, section=None):
    """Each local link of a page, or of one section of its text, as a file and an anchor."""
    text = re.sub(r"`[^`\n]*`", "", section or prose(page))
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", text):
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


def test_the_readme_leads_to_the_index_and_the_index_lists_every_page():
    assert INDEX in {file for file, _ in links(README)}
    assert set(MANUAL) - {file for file, _ in links(INDEX)} == {INDEX}


@pytest.mark.parametrize("group", GROUPS)
def test_the_index_has_a_table_of_each_groups_pages_that_begins_with_a_guide(group):
    rows = re.search(rf"(?im)^\| {group} \|.*\n.*\n((?:\|.*\n)+)", INDEX.read_text())[1]
    assert {file for file, _ in links(INDEX, rows)} == set(ROOT.glob(f"docs/{group}/*.md"))
    assert rows.startswith("| **[")


def test_every_page_but_the_index_and_the_glossary_is_in_a_group():
    ungrouped = {page for page in MANUAL if page.parent.name not in GROUPS}
    assert ungrouped == {INDEX, ROOT / "docs/glossary.md"}


def test_the_pages_that_other_files_name_exist():
    folders = [*FOLDERS.split("|"), "src", "systemd"]
    files = [
        file
        for folder in folders
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".cfg", ".yml", ".toml", ".service")
    ]
    named = {
        (name, file)
        for file in files
        for name in re.findall(r"\bdocs/[a-z/-]+\.md", file.read_text())
    }
    assert named
    assert [(name, file) for name, file in named if not (ROOT / name).exists()] == []


def test_the_page_on_installing_lists_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/start/installing.md").read_text())
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == project["optional-dependencies"].keys()
