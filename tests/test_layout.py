"""The layout of the checkout: which tests may import which, and how full a folder may be.

A suite is a top-level folder of tests/. Suites share helpers only through tests/support.
"""

import re
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.support.paths import ROOT, SOURCE_FOLDERS

MAX_FILES_IN_A_FOLDER = 20
# Parsing every file would take seconds. ruff allows a relative import only of a sibling.
_IMPORT = re.compile(r"(?m)^ *(?:import (tests\.[\w.]+)|from (tests\b[\w.]*) import (\([^)]*|.*))")


def imported_names(source):
    """Yield the dotted name of everything that `source` imports from tests/."""
    for whole, module, names in _IMPORT.findall(source):
        if whole:
            yield whole
        for name in re.sub(r"#.*|\(| as \w+", "", names).replace(",", " ").split():
            yield f"{module}.{name}"


def leaves_its_suite(importer, name):
    return name.split(".")[1] not in (importer.split("/")[1], "support")


def is_test_file_of_another_folder(importer, name):
    folder, found, _ = name.partition(".test_")
    return bool(found) and folder.split(".") != importer.split("/")[:-1]


@cache
def all_imports():
    return [
        (str(path.relative_to(ROOT)), name)
        for path in sorted((ROOT / "tests").rglob("*.py"))
        for name in imported_names(path.read_text())
    ]


def test_every_form_of_import_is_read():
    lines = [
        "import os",
        "import tests.a.b as c",
        "    from tests.d import e as f, g  # noqa",
        "from tests import (\n    h,\n    i,\n)",
    ]
    expected = ["tests.a.b", "tests.d.e", "tests.d.g", "tests.h", "tests.i"]
    assert list(imported_names("\n".join(lines))) == expected


@pytest.mark.parametrize(
    ("importer", "name", "leaves", "is_foreign_test"),
    [
        ("tests/cli/test_a.py", "tests.support.server.Server", False, False),
        ("tests/cli/test_a.py", "tests.cli.test_b.helper", False, False),
        ("tests/cli/test_a.py", "tests.workers.rig.Rig", True, False),
        ("tests/cli/deep/test_a.py", "tests.cli.test_b.helper", False, True),
        ("tests/support/server.py", "tests.cli.test_b", True, True),
    ],
)
def test_the_rules_tell_allowed_imports_from_others(importer, name, leaves, is_foreign_test):
    assert leaves_its_suite(importer, name) is leaves
    assert is_test_file_of_another_folder(importer, name) is is_foreign_test


def test_suites_share_helpers_only_through_support():
    assert [one for one in all_imports() if leaves_its_suite(*one)] == []


def test_nothing_imports_from_a_test_file_of_another_folder():
    assert [one for one in all_imports() if is_test_file_of_another_folder(*one)] == []


def test_no_source_folder_is_too_full():
    files = [path for folder in SOURCE_FOLDERS for path in folder.rglob("*.py")]
    counts = Counter(str(path.parent.relative_to(ROOT)) for path in files)
    assert {name: count for name, count in counts.items() if count > MAX_FILES_IN_A_FOLDER} == {}


def test_no_modules_import_each_other_in_a_cycle():
    """import-linter compares siblings. This also finds a cycle through a package's __init__.py."""
    graph = grimp.build_graph("shoal", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 500
