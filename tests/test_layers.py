"""Folders import one way, and nothing imports in a circle."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only those after it. docs/architecture.md shows the same order.
LAYERS = {
    "": "sim ssdcache",
    "ssdcache": "torch cache keys recorder models batches runtime store planner stats rows "
    "jit threads exits arrays checks imports clock errors",
    "ssdcache.torch": "collection embedding module wrapping dividing patches following weight "
    "gradient lazy table transfer fused prefetching storage opening averaging remote ranks owner "
    "optimizer_state copies snapshots reference options autograd table_cache recording job link "
    "tensors",
    "sim": "__main__ cli report api commands wording search trials model counting layout results "
    "forecast config steps totals traces options tables support",
    "sim.search": "tuner in_memory side_by_side buying changes remedy hardware ranks levers sizing "
    "resident size_grid evaluator targets prices",
    "sim.traces": "read synthetic prepare saved formats merging sampling miss_curve depths subset "
    "trace",
}


def imports():
    """Pairs of modules, including imports inside functions and those for type checkers."""
    files = [file for package in ("sim", "ssdcache") for file in (ROOT / package).rglob("*.py")]
    modules = {file.relative_to(ROOT).with_suffix("").parts: file for file in files}
    for module, file in modules.items():
        # The two public lists of names, which import nothing until one is asked for.
        if module[1] == "__init__":
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = tuple(getattr(node, "module", "").split(".")) * hasattr(node, "module")
                for alias in node.names:
                    named = (*prefix, *alias.name.split("."))
                    options = named, (*named, "__init__"), prefix, (*prefix, "__init__")
                    if target := next((each for each in options if each in modules), None):
                        yield module, target


def edges_by_folder():
    """An import is an edge between two children of the folder in which its two ends part."""
    edges = defaultdict(set)
    for source, target in imports():
        at = next(
            at for at, pair in enumerate(zip(source, target, strict=False)) if len(set(pair)) > 1
        )
        edges[".".join(source[:at])].add((source[at], target[at]))
    return edges


def test_imports_follow_the_layers_and_form_no_cycle():
    edges = edges_by_folder()
    assert ("cli", "api") in edges["sim"]
    for folder, pairs in edges.items():
        order = LAYERS.get(folder, "").split()
        sorter = TopologicalSorter()
        for source, target in [*pairs, *pairwise(order)]:
            sorter.add(target, source)
            assert not order or {source, target} <= {*order, "__init__"}, (folder, source, target)
        sorter.prepare()
