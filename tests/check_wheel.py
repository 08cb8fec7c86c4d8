"""Build the sdist and the wheel, and run the demo from the wheel as a new user would.

The environment is outside the checkout, with no torch and no CUDA toolkit on its path.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("normc", "benchmarks", "docs", "examples", "tests")
FILES = ("pyproject.toml", "MANIFEST.in", "Makefile", "README.md", "CHANGELOG.md", "LICENSE")
HOST_TOOLS = ("g++", "as", "ld")  # all that the CPU's kernels need

# Without the last check, a toolkit that the system's loader knows of could hide a missing wheel.
PROBE = """
import importlib.util, runpy, sys
import normc

assert normc.__file__.startswith(sys.prefix), normc.__file__
assert importlib.util.find_spec("torch") is None
demo = runpy.run_path("demo.py", run_name="__main__")
assert demo["fn"].target in ("cuda", "cpu") and demo["shown"].kernels[0].registers
normc.export(demo["graph"], "exported", targets=["sm_80"])
normc.load("exported")
loaded = {line.split(maxsplit=5)[-1] for line in open("/proc/self/maps") if "libnvrtc" in line}
assert loaded and all(path.startswith(sys.prefix) for path in loaded), loaded
"""


def run(*command: object, **options: object) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:
        sys.exit(f"{' '.join(words)}\nfailed:\n{done.stdout[-3000:]}{done.stderr}")


def build(source: Path) -> tuple[Path, Path]:
    """From a copy, since an old egg-info's list of files would hide one that is not declared."""
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # the wheel, from the sdist
    (sdist,), (wheel,) = source.glob("dist/*.tar.gz"), source.glob("dist/*.whl")

    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        in_sdist = {name.partition("/")[2] for name in tar.getnames()}
        in_wheel = set(archive.namelist())
    package = {"normc/py.typed", *(name for name in files if name.startswith("normc/"))}
    for path, missing in ((sdist, files - in_sdist), (wheel, package - in_wheel)):
        if missing:
            sys.exit(f"{path.name} lacks {', '.join(sorted(missing))}")
    return sdist, wheel


def try_out(wheel: Path, home: Path) -> None:
    venv.create(home / "venv", symlinks=True)
    programs = home / "venv" / "bin"
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    run(*pip, "install", "--no-compile", wheel, cwd=home)
    for tool in HOST_TOOLS:
        (programs / tool).symlink_to(shutil.which(tool) or sys.exit(f"This check needs {tool}."))
    shutil.copy(ROOT / "examples" / "demo.py", home)
    bare = {"cwd": home, "env": {"PATH": str(programs), "HOME": str(home)}}
    run(programs / "python", "-c", PROBE, **bare)
    run(programs / "normc", "--help", **bare)


def main() -> None:
    os.environ.pop("PYTHONPATH", None)  # pip would take what it finds there as installed
    with tempfile.TemporaryDirectory() as folder:
        workspace = Path(folder).resolve()
        sdist, wheel = build(workspace / "source")
        try_out(wheel, workspace / "home")
        shutil.copytree(wheel.parent, ROOT / "dist", dirs_exist_ok=True)
    print(f"dist/{sdist.name} and dist/{wheel.name} are whole, and the wheel runs the demo.")


if __name__ == "__main__":
    main()
