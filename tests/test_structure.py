"""Rules for the package's shape that import-linter and mypy cannot state."""

import ast
import graphlib
import re
from collections import Counter
from functools import cache
from pathlib import Path

import grimp

import impasto
from impasto.families.registry import published

ROOT = Path(impasto.__file__).parent
TESTS = Path(__file__).parent


@cache
def trees():
    return {path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}


def test_no_module_imports_itself_through_others():
    imports = grimp.build_graph("impasto", exclude_type_checking_imports=True, cache_dir=None)
    needs = {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(needs)  # a cycle raises, and is named


def test_each_class_name_is_used_once():
    names = Counter(node.name for tree in trees().values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_families_test_a_familys_name():
    names = {*published(), *(architecture.family for architecture, _ in published().values())}
    comparisons = [
        f"{path}:{node.lineno}"
        for path, tree in trees().items()
        if path.parts[0] != "families"
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert comparisons == []


def private_names_defined(nodes):
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return {name for name in names if re.fullmatch(r"_[^_].*", name)}


def names_reached(node):
    """The attributes that a node reads, writes, imports, or names to a function such as setattr or patch."""
    match node:
        case ast.Attribute(attr=name):
            return [name]
        case ast.ImportFrom(names=aliases):
            return [alias.name for alias in aliases]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if re.search("attr$|patch|object", name):
            texts = (each.value for each in node.args[:2] if isinstance(each, ast.Constant))
            return [str(text).rpartition(".")[2] for text in texts]
    return []


def test_tests_reach_impastos_private_attributes_only_through_the_helper():
    private = private_names_defined(node for tree in trees().values() for node in ast.walk(tree))
    private -= {"_modules", "_replace"}  # torch's modules and named tuples have these too
    reached = {}
    for path in TESTS.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        if names := {name for node in nodes for name in names_reached(node)} & private - private_names_defined(nodes):
            reached[path.relative_to(TESTS).as_posix()] = names
    assert reached.pop("support/internals.py")
    assert reached == {}
