"""The package's imports go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "tae_fast"
# From the bottom to the top: a part may import only those before it.
ORDER = [
    "extension",
    "tokens",
    "inputs",
    "reference",
    "backends",
    "ops",
    "autograd",
    "functional",
    "module",
    "released",
]
ORDER += ["classify", "integrations"]


def part(name):
    """The module or folder of the package in which a dotted name lies. `products` serves the CPU backend."""
    top = name.split(".")[1]
    return "backends" if top == "products" else top


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_by_part():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        importer = part(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        used = {part(name) for name in imported_names(path) if name.startswith("tae_fast.")}
        found.setdefault(importer, set()).update(used - {importer})
    return found


def test_no_part_imports_one_above_it_even_by_way_of_others():
    imports = imports_by_part()
    assert set(ORDER) <= imports.keys()
    for place, name in enumerate(ORDER):
        imports[name] |= set(ORDER[:place])
    TopologicalSorter(imports).prepare()  # Raises, and names the parts, if there is a cycle.
