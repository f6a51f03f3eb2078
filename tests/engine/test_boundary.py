"""import-linter checks the workflows' imports. This checks their attribute accesses."""

import ast
from pathlib import Path

import gpu_clustval

INTERNAL_ATTRIBUTES = {"statistics", "prepared", "kmeans_rows", "executor", "_backend"}


def test_workflows_use_no_internal_attributes_of_the_engine():
    paths = list((Path(gpu_clustval.__file__).parent / "_workflows").rglob("*.py"))
    accesses = [
        f"{path.name}:{node.lineno} .{node.attr}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in INTERNAL_ATTRIBUTES
    ]
    assert paths and not accesses
