"""Rules for the package's shape that import-linter and mypy cannot state."""

import ast
import graphlib
from collections import Counter
from functools import cache
from pathlib import Path

import grimp

import impasto
from impasto.families.registry import published

ROOT = Path(impasto.__file__).parent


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
