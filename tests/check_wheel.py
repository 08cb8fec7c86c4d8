"""Build the sdist and the wheel, and install normc as a new user would.

The demo runs from the wheel and from a git URL, in an environment outside the checkout with no
torch and no CUDA toolkit on its path. Beside each CUDA build of torch, pip must change nothing.
"""

import json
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

# What each build of torch pins: the toolkit, the bindings, and NVRTC's wheel through the toolkit.
TORCHES = {
    "2.14.1+cu126": ("12.6.3", "12.9.4", "nvidia-cuda-nvrtc-cu12", "12.6.85"),
    "2.11.0+cu128": ("12.8.1", "12.9.4", "nvidia-cuda-nvrtc-cu12", "12.8.93"),
    "2.11.0+cu130": ("13.0.2", "13.0.3", "nvidia-cuda-nvrtc", "13.0.88"),
    "2.9.1+cu130": ("", "", "nvidia-cuda-nvrtc", "13.0.48"),  # it pins only the wheel
}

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


def run(*command: object, **options: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:
        sys.exit(f"{' '.join(words)}\nfailed:\n{done.stdout[-3000:]}{done.stderr}")
    return done.stdout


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


def new_environment(home: Path) -> tuple[object, ...]:
    """The start of a command that installs into it."""
    venv.create(home / "venv", symlinks=True)
    return sys.executable, "-m", "pip", "--python", home / "venv/bin/python", "install"


def git_url(source: Path) -> str:
    author = ("-c", "user.name=normc", "-c", "user.email=normc@example.invalid")
    for words in (("init",), ("add", *FOLDERS, *FILES), (*author, "commit", "-m", "All")):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def beside_torch(wheel: Path, home: Path, version: str) -> None:
    """Only metadata stands for torch and its CUDA wheels, since pip reads nothing else."""
    install, (toolkit, bindings, nvrtc, release) = new_environment(home), TORCHES[version]
    extra = f'Provides-Extra: nvrtc\nRequires-Dist: {nvrtc}=={release}; extra == "nvrtc"'
    pins = (f"cuda-toolkit[nvrtc]=={toolkit}", f"cuda-bindings=={bindings[:2]}.*")
    present = {
        "torch": (version, "\n".join(f"Requires-Dist: {pin}" for pin in pins)),
        "cuda-toolkit": (toolkit, extra),
        "cuda-bindings": (bindings, ""),
        nvrtc: (release, ""),
    }
    wanted = [wheel, f"{wheel}[torch]"]
    if not toolkit:  # only the extra makes pip read this torch's pins
        present = {"torch": (version, f"Requires-Dist: {nvrtc}=={release}"), nvrtc: (release, "")}
        del wanted[0]
    (packages,) = home.glob("venv/lib/python*/site-packages")
    for name, (number, rest) in present.items():
        (folder := packages / f"{name.replace('-', '_')}-{number}.dist-info").mkdir()
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n{rest}\n"
        (folder / "METADATA").write_text(text)
    for ours in wanted:
        report = json.loads(run(*install, "--quiet", "--dry-run", "--report", "-", ours))
        names = {each["metadata"]["name"].replace("_", "-") for each in report["install"]}
        if changed := [name for name in names if name in present or name.startswith("nvidia")]:
            sys.exit(f"Beside torch {version}, {ours} installs {', '.join(changed)}")


def try_out(wanted: object, home: Path) -> None:
    programs = home / "venv" / "bin"
    run(*new_environment(home), "--no-compile", wanted, cwd=home)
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
        try_out(wheel, workspace / "from-wheel")
        try_out(git_url(workspace / "source"), workspace / "from-git")
        for version in TORCHES:
            beside_torch(wheel, workspace / version, version)
        shutil.copytree(wheel.parent, ROOT / "dist", dirs_exist_ok=True)
    print(f"dist/{sdist.name} and dist/{wheel.name} are whole, install, and run the demo.")


if __name__ == "__main__":
    main()
