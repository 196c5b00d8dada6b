"""Every public name and signature, against public_api.txt. Run this file as a script to rewrite that."""

import importlib
import inspect
import re
from pathlib import Path

import pagefold as pf
from pagefold.compat._kernel import Kernel

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGE = Path(__file__).parents[2] / "src" / "pagefold"


def public_modules():
    paths = (path.relative_to(PACKAGE.parent).with_suffix("").parts for path in PACKAGE.rglob("*.py"))
    names = sorted(".".join(parts).removesuffix(".__init__") for parts in paths)
    return [importlib.import_module(name) for name in names if "._" not in name]


def parameters(function, skipped=0):
    """Their names, order, kinds and defaults."""
    given = list(inspect.signature(function).parameters.values())[skipped:]
    public = [each.replace(annotation=each.empty) for each in given if not each.name.startswith("_")]
    return str(inspect.Signature(public)).replace(repr(pf.Mask()), "Mask()")


def describe(name, value):
    if isinstance(value, Kernel):
        yield f"{name}[grid]{parameters(value.__wrapped__, 1)}"
    elif callable(value):
        yield name + parameters(value)
    elif inspect.ismodule(value) or inspect.isdatadescriptor(value):
        yield name
    else:
        yield f"{name} = {value!r}"
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("pagefold.")]
        for member in sorted({member for base in own for member in vars(base) if not member.startswith("_")}):
            if member not in inspect.signature(value).parameters:
                yield from describe(f"{name}.{member}", getattr(value, member))


def surface():
    return [
        line
        for module in public_modules()
        for name in sorted(getattr(module, "__all__", ()))
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_names_and_signatures_are_as_pinned():
    """Outside programs rely on each line. Add lines and keywords sparingly, and change nothing else."""
    assert surface() == PINNED.read_text().splitlines(), f"if this is meant, run: python {__file__}"


def test_no_module_defines_a_public_name_beside_its_list():
    for module in public_modules():
        defined = {name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
        assert {name for name in defined if not name.startswith("_")} <= {*getattr(module, "__all__", ())}, module


def test_the_api_page_has_each_top_level_name():
    page = (PACKAGE.parents[1] / "docs" / "api.md").read_text()
    headings = " ".join(re.findall("^### .*", page, re.MULTILINE))
    assert [name for name in pf.__all__ if not re.search(rf"`{name}\b", headings) and name != "Plan"] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join([*surface(), ""]))
