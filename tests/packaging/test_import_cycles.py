"""Any module can be the first one that a program imports."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def source_modules():
    return {
        ".".join(path.relative_to(ROOT / project).with_suffix("").parts).removesuffix(".__init__"): path
        for project in ("protos", "shared", "services")
        for path in (ROOT / project / "triptych").rglob("*.py")
    }


def with_packages(module):
    parts = module.split(".")
    return {".".join(parts[:length]) for length in range(1, len(parts) + 1)}


def modules_run_by(module, path):
    """Returns what a module's top-level imports run, which includes the packages on the way to each."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {each for name in names for each in with_packages(name)} - with_packages(module)


def test_no_module_imports_itself_through_others():
    modules = source_modules()
    graph = {module: modules_run_by(module, path) & modules.keys() for module, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("triptych.core.settings") < order.index("triptych.cli.flags")
