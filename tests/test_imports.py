"""Imports point one way, and `import normc` loads nothing heavy."""

import ast
import subprocess
import sys
from pathlib import Path

import normc

ROOT = Path(__file__).parents[1] / "normc"
LAYERS = ("errors", "ir", "passes", "schedules", "codegen", "top", "torch")


def layer(module):
    name = [*module.split("."), ""][1]
    return name if name in (*LAYERS, "runtime") else "top"


def imports():
    """Each (importer, imported module, whether it waits until a function runs)."""
    for path in ROOT.rglob("*.py"):
        importer = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        tree = ast.parse(path.read_text(encoding="utf-8"))
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        lazy = {inner for function in functions for inner in ast.walk(function)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{importer} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield importer, prefix + alias.name, node in lazy


def allowed(importer, imported, lazy):
    source, target = layer(importer), layer(imported)
    if source == "runtime":
        return target in ("runtime", "errors")
    if target == "runtime":  # the launch contract is plain data, which generated code fills in
        contract = imported.startswith("normc.runtime.launch")
        return source in ("top", "torch") or (source == "codegen" and contract)
    if (source, target) == ("top", "torch"):  # reached only once a tensor has been seen
        return lazy
    return LAYERS.index(target) <= LAYERS.index(source)


def test_imports_point_one_way():
    ours = [edge for edge in imports() if edge[1].split(".")[0] == "normc"]
    assert ours and not [edge for edge in ours if not allowed(*edge)]


def test_only_the_torch_package_imports_torch():
    users = {layer(importer) for importer, name, _ in imports() if name.split(".")[0] == "torch"}
    assert users == {"torch"}


def test_importing_normc_loads_nothing_heavy():
    script = "import sys; old = set(sys.modules); import normc; print(*set(sys.modules) - old)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT.parent, text=True)
    loaded = {name.split(".")[0] for name in output.split()}
    assert "normc" in loaded
    assert not loaded & {"numpy", "ml_dtypes", "jinja2", "networkx", "cuda", "torch"}


def test_the_exports_exist_and_the_version_is_the_projects():
    assert all(callable(getattr(normc, name)) for name in normc.__all__)
    assert f'version = "{normc.__version__}"' in (ROOT.parent / "pyproject.toml").read_text()
