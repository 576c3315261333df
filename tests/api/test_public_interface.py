"""Every public name is promised for ever, so a change to one must show in public_interface.txt.

After adding to the interface: python tests/api/test_public_interface.py > tests/api/public_interface.txt
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

from jax_tenon.api.backend import BaseBackend
from jax_tenon.codegen import CodeGenerator

ROOT = Path(__file__).parents[2]
MODULES = ("jax_tenon", "jax_tenon.codegen", "jax_tenon.forwarding", "jax_tenon.tuning")
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in sorted(module.__all__)
}
_SPECIAL = ("__init__", "__call__", "__enter__")


def signature(function):
    def typed(annotation):
        if annotation is inspect.Parameter.empty:
            return "UNTYPED"
        return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)

    found, parts = inspect.signature(function), []
    for p in found.parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f" = {p.default!r}"
        parts += [f"{stars}{p.name}: {typed(p.annotation)}{default}"] * (p.name not in ("self", "cls"))
    return f"({', '.join(parts)}) -> {typed(found.return_annotation)}"


def members(cls):
    """Of a dataclass only the fields are public, and of a code generator only the constructor."""
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            yield f"{field.name}: {field.type}{default}"
        return
    annotations, defined = inspect.get_annotations(cls), dict(vars(cls))
    if BaseBackend in cls.__bases__:  # which is not public, though its members are
        annotations, defined = inspect.get_annotations(BaseBackend) | annotations, vars(BaseBackend) | defined
    for name in dict.fromkeys([*annotations, *defined]):
        if name not in _SPECIAL and (name.startswith("_") or issubclass(cls, CodeGenerator)):
            continue
        value = defined.get(name)
        if isinstance(value, property):
            yield f"property {name}{signature(value.fget)}"
        elif inspect.isroutine(value):
            abstract = "abstract " * getattr(value, "__isabstractmethod__", False)
            yield f"{abstract}{name}{signature(getattr(cls, name))}"
        else:
            yield f"{name}: {annotations.get(name, 'UNTYPED')}" + f" = {value!r}" * (name in defined)


def described(name):
    value = PUBLIC[name]
    if inspect.isclass(value):
        bases = ", ".join(base.__name__ for base in value.__bases__ if base in PUBLIC.values())
        return "\n    ".join([f"class {name}" + f"({bases})" * bool(bases), *members(value)])
    if hasattr(value, "__args__"):
        if not isinstance(value, types.UnionType):
            return f"{name} = {value}"
        return f"{name} = {' | '.join(member.__name__ for member in value.__args__)}"
    return f"{name}{signature(value)}"


def test_the_interface_is_as_promised():
    promised = Path(__file__).with_name("public_interface.txt").read_text()
    assert "\n".join(map(described, PUBLIC)).splitlines() == promised.splitlines()


@pytest.mark.parametrize("name", PUBLIC)
def test_each_name_is_typed_and_documented_and_needs_no_inside_type(name):
    assert "UNTYPED" not in described(name)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert re.search(rf"`[\w.]*\b{name.rpartition('.')[2]}\b", manual)
    scope = vars(sys.modules[PUBLIC[name].__module__])
    for word in re.findall(r"(?<!\.)\b[A-Z]\w+", described(name)):
        if inspect.isclass(used := scope.get(word)) and used.__module__.startswith("jax_tenon."):
            assert used in PUBLIC.values(), f"{name} needs {used}"


def test_plugins_import_only_public_names():
    for path in ROOT.glob("plugins/*/src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for imported in (prefix + alias.name for alias in node.names):
                    if imported.partition(".")[0] == "jax_tenon":
                        assert imported in PUBLIC or imported in MODULES, f"{path} imports {imported}"


if __name__ == "__main__":
    print(*map(described, PUBLIC), sep="\n")
