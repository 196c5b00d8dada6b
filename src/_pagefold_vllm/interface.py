"""Reads the interface of a vLLM from its Python source, without importing it."""

import ast
import tomllib
from collections.abc import Iterator
from pathlib import Path

# By file and then by dotted name, that name's parts. A name that is absent has no entry.
Interface = dict[str, dict[str, list[str]]]


def recorded() -> Interface:
    """All that the plugin touches, as the newest served release has it."""
    files = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {file: {name: parts.split() for name, parts in names.items()} for file, names in files.items()}


def read(package: Path, like: Interface) -> Interface:
    """What the `vllm` folder `package` has under the names of `like`."""
    found: Interface = {}
    for file, names in like.items():
        module = ast.parse(path.read_bytes() if (path := package / file).is_file() else b"")
        members = dict(_members(module))
        found[file] = {name: _parts(members[name]) for name in names if name in members}
    return found


def changes(old: Interface, new: Interface) -> Iterator[str]:
    for file in old:
        for name in old[file] | new[file]:
            before, after = old[file].get(name), new[file].get(name)
            if before is None or after is None:
                yield f"{file} {'gained' if before is None else 'lost'} {name}"
                continue
            yield from (f"{name} gained {part}" for part in after if part not in before)
            yield from (f"{name} lost {part}" for part in before if part not in after)
            if before != after and set(before) == set(after):
                yield f"{name} has another order"


def _members(scope: ast.Module | ast.ClassDef | ast.If, prefix: str = "") -> Iterator[tuple[str, ast.AST]]:
    """Classes, functions, variables and imported names. A class's include what its methods assign to `self`."""
    for node in ast.walk(scope) if prefix else ():
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield prefix + node.attr, node
    for node in scope.body:
        if isinstance(node, ast.If):
            yield from _members(node, prefix)
        elif isinstance(node, ast.ClassDef):
            yield from _members(node, f"{prefix}{node.name}.")
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ImportFrom):
            yield from ((prefix + (each.asname or each.name), node) for each in node.names)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            yield prefix + ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0]), node


def _parts(node: ast.AST) -> list[str]:
    """A function's parameters, a dataclass's fields, or another class's abstract methods. A variable has none."""
    if isinstance(node, ast.FunctionDef):
        names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        return [name for name in names if name not in ("self", "cls")]
    if not isinstance(node, ast.ClassDef):
        return []
    if _is_marked(node, "dataclass"):
        return [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
    return [each.name for each in node.body if isinstance(each, ast.FunctionDef) and _is_marked(each, "abstractmethod")]


def _is_marked(node: ast.ClassDef | ast.FunctionDef, decorator: str) -> bool:
    return any(decorator in ast.unparse(each) for each in node.decorator_list)
