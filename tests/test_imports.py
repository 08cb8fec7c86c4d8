"""Imports point one way, and `import normc` loads nothing heavy."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import normc

ROOT = Path(__file__).parents[1]
# A package may import those on earlier lines, and none of the others on its own line.
ORDER = (
    ("errors",),
    ("runtime", "ir"),
    ("passes",),
    ("schedules",),
    ("codegen",),
    ("compiler",),
    ("cpu", "emulator"),
    ("api",),
    ("aot",),
    ("tools",),
    ("torch", "jax"),
    ("__init__", "__main__"),
)
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "normc").rglob("*.py")
}


def package(module):
    return [*module.split("."), "__init__"][1]


def imported_names(source):
    """The dotted name of all that is imported, wherever the import stands."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and is_import_call(node):
            name = node.args[0]
            assert isinstance(name, ast.Constant), f"{ast.unparse(node)} hides what it imports"
            yield name.value


def is_import_call(call):
    return ast.unparse(call.func).endswith(("import_module", "__import__"))


@functools.cache
def imports():
    """For each module, the modules of ours and the libraries that it imports."""

    def module_of(name):
        while name not in MODULES and "." in name:
            name = name.rpartition(".")[0]
        return name

    return {
        module: set(map(module_of, imported_names(path.read_text(encoding="utf-8"))))
        for module, path in MODULES.items()
    }


def modules_loaded_by(script):
    script = f"import sys\n{script}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())


def test_every_way_to_import_is_seen():
    source = """
import a.b
if TYPE_CHECKING:
    from c import d
def lazy():
    from e.f import g
    importlib.import_module("h.i")
"""
    assert set(imported_names(source)) == {"a.b", "c.d", "e.f.g", "h.i"}
    with pytest.raises(AssertionError, match="hides"):
        list(imported_names("importlib.import_module(name)"))


def test_packages_import_only_those_below_them():
    upward = [
        f"{module} imports {other}"
        for module, others in imports().items()
        for other in others & MODULES.keys()
        if package(other) != package(module) and LEVELS[package(other)] >= LEVELS[package(module)]
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    assert MODULES.keys() <= set(graphlib.TopologicalSorter(imports()).static_order())


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_only_its_own_package_imports_a_framework(library):
    users = {package(module) for module, others in imports().items() if library in others}
    assert users == {library}


def test_importing_normc_loads_nothing_heavy():
    loaded = modules_loaded_by("import normc") - modules_loaded_by("")
    assert "normc" in loaded
    assert not loaded & {"numpy", "ml_dtypes", "jinja2", "networkx", "cuda", "torch", "jax"}


def test_a_first_call_from_the_disk_cache_loads_no_planner():
    call = "import normc, numpy; normc.jit(normc.rms_norm, target='cpu')(numpy.ones((3, 5)))"
    modules_loaded_by(call)
    assert not modules_loaded_by(call) & {"jinja2", "normc.schedules.planner"}


def test_tensors_work_when_torch_is_imported_after_normc():
    script = """
import normc
function = normc.jit(lambda x: x * 2, target="numpy")
import torch
x = torch.ones(3, requires_grad=True)
function(x).sum().backward()
assert x.grad.tolist() == [2, 2, 2]
"""
    assert "normc.torch.autograd" in modules_loaded_by(script)


def test_the_exports_exist_and_the_version_is_the_projects():
    assert all(callable(getattr(normc, name)) for name in normc.__all__)
    assert f'version = "{normc.__version__}"' in (ROOT / "pyproject.toml").read_text()
