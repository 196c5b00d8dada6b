"""Imports point down the table of docs/internals/architecture.md, which lists every part of the package."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "src/pagefold"
BACK_ENDS = {"_backends/cpu/", "_backends/hopper/", "_backends/triton/"}


def layers():
    """Each file or folder of the table, and its row."""
    table = (ROOT / "docs/internals/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {part: row for row, cell in enumerate(cells) for part in re.findall("`(.*?)`", cell)}


def part_of(file):
    path = file.relative_to(PACKAGE).parts
    depth = 2 if path[0] == "_backends" else 1
    return "/".join(path[:depth]) + "/" * (len(path) > depth)


def file_of(module):
    """None for a name that is no module."""
    path = PACKAGE.parent.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def imported_by(file):
    """The package's files that `file` imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (file_of(each.name) for each in node.names if each.name.partition(".")[0] == "pagefold")
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file}:{node.lineno}: import by the full name"
            if node.module.partition(".")[0] == "pagefold":
                yield from (file_of(f"{node.module}.{each.name}") or file_of(node.module) for each in node.names)


def test_the_table_lists_every_part_and_no_other():
    assert set(layers()) == {part_of(file) for file in PACKAGE.rglob("*.py")}, "update docs/internals/architecture.md"


def test_imports_point_down_and_no_back_end_imports_another():
    rows = layers()
    imports = {(part_of(file), part_of(other)) for file in PACKAGE.rglob("*.py") for other in imported_by(file)}
    assert ("_core/", "_backends/dispatch.py") in imports
    assert not {(part, other) for part, other in imports if rows[other] < rows[part]}
    assert not {(part, other) for part, other in imports if part != other and {part, other} <= BACK_ENDS}


def test_only_one_part_uses_private_names_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|^ *from torch\S* import .*\b_\w", re.MULTILINE)
    assert {part_of(file) for file in PACKAGE.rglob("*.py") if private.search(file.read_text())} == {"_torch/"}
