"""The cache builds once, and survives whatever happens to its folder."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import normc as nc
from normc.compiler import cuda as compiler
from normc.compiler.plan_cache import fingerprint
from normc.errors import BadValue
from normc.ir.graph import finish
from normc.runtime import cache, nvrtc_library


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NORMC_CACHE_SIZE_MB", raising=False)
    monkeypatch.setattr(cache, "_memory", {})
    return tmp_path / "cache"


def fetch(key, data=b"built"):
    """What a new process would get for `key`: the entry on disk, else `data`."""
    cache._memory.clear()
    return cache.cached([key], lambda: data)


def start(code):
    source = f"import os, signal\nfrom normc.runtime import cache\n{code}"
    return subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True)


def test_builds_once_and_counts():
    before = cache.cache_info()
    assert cache.cached(["k"], lambda: b"first") == b"first"
    assert cache.cached(["k"], lambda: b"second") == b"first"
    assert fetch("k") == b"first"
    assert cache.cached(["support"], lambda: b"", counted=False) == b""
    assert cache.cache_info() == cache.CacheInfo(before.compiles + 1, before.hits + 2)


def test_key_parts_do_not_run_together():
    assert cache.cached(["ab", "c"], lambda: b"1") != cache.cached(["a", "bc"], lambda: b"2")


def test_failed_build_is_tried_again():
    with pytest.raises(ZeroDivisionError):
        cache.cached(["k"], lambda: bytes(1 // 0))
    assert fetch("k") == b"built"


def test_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("NORMC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "normc"


def test_threads_share_one_build():
    builds = []

    def build():
        builds.append(1)
        time.sleep(0.05)
        return b"built"

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.cached(["k"], build), range(8))) == {b"built"}
    assert len(builds) == 1


def test_eight_processes_on_one_empty_cache(folder):
    code = """
for i in range(40):
    assert cache.cached([str(i)], lambda: bytes([i]) * 50_000) == bytes([i]) * 50_000
"""
    for process in [start(code) for _ in range(8)]:
        process.communicate()
        assert process.returncode == 0
    assert [path.suffix for path in folder.iterdir()] == [".code"] * 40
    assert fetch("7") == b"\7" * 50_000


def test_eight_processes_compile_one_graph_and_a_ninth_needs_no_compiler():
    code = """
import sys, normc as nc
g = nc.Graph()
g.output(nc.rms_norm(g.input("x", (4, 64), "float32")))
(kernel,) = nc.compile(g, target="sm_90").kernels
slow = {"cuda.bindings", "cuda.pathfinder", "jinja2", "networkx"}
print(kernel.registers, nc.cache_info().compiles, *slow & {*sys.modules})
"""
    outputs = [process.communicate()[0].split() for process in [start(code) for _ in range(8)]]
    (registers,) = {output[0] for output in outputs}
    assert start(code).communicate()[0].split() == [registers, "0"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"],
    ids=["empty", "truncated", "changed"],
)
def test_damaged_entry_is_rebuilt(folder, damage):
    fetch("k", b"old")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch("k", b"new") == b"new"
    assert fetch("k", b"newer") == b"new"


@pytest.mark.parametrize(
    ("calls", "number"),
    [(["open", "utime"], errno.EROFS), (["replace"], errno.ENOSPC)],
    ids=["read-only", "full"],
)
def test_unwritable_folder_still_serves(folder, monkeypatch, calls, number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    fetch("old", b"old")
    with monkeypatch.context() as patch:  # permissions would not stop root
        for call in calls:
            patch.setattr(os, call, refuse)
        assert fetch("old") == b"old"
        assert fetch("new", b"new") == b"new"
        assert cache.cached(["new"], lambda: b"again") == b"new"
    assert len(list(folder.iterdir())) == 1


def test_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert fetch("k") == b"built"


def test_killed_writer_leaves_no_entry_and_is_swept(folder):
    process = start("""
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
cache.cached(["k"], lambda: b"lost")
""")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    (leftover,) = folder.iterdir()
    assert fetch("k") == b"built"
    assert leftover.exists(), "a young temporary file may still have a writer"
    os.utime(leftover, (0, 0))
    cache._room.clear()
    fetch("other")
    assert not leftover.exists()


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
def test_shared_folder_is_refused_with_one_warning(folder, mode):
    fetch("k", b"planted")
    folder.chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        assert fetch("k") == fetch("other") == b"built"
    assert len(caught) == 1
    assert len(list(folder.iterdir())) == 1


def test_folder_of_another_user_is_refused(folder, monkeypatch):
    fetch("k", b"planted")
    if os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert fetch("k") == b"built"


def test_entry_that_others_can_write_is_rebuilt(folder):
    fetch("k", b"planted")
    next(folder.iterdir()).chmod(0o666)
    assert fetch("k") == b"built"


def test_bound_evicts_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("NORMC_CACHE_SIZE_MB", "1")
    cache.remember(["tuned"], b"record")
    big = bytes(100_000)
    for i in range(20):
        for path in folder.iterdir():  # a second passes, whatever the clock's resolution
            os.utime(path, (0, path.stat().st_mtime - 1))
        fetch(str(i), big)
        assert fetch("0") == big
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert fetch("19") == big
    assert fetch("1") == b"built"
    assert cache.recall(["tuned"]) == b"record"


@pytest.mark.parametrize("setting", ["lots", "-1", "nan"])
def test_bad_bound_is_named(monkeypatch, setting):
    monkeypatch.setenv("NORMC_CACHE_SIZE_MB", setting)
    with pytest.raises(BadValue, match=f"NORMC_CACHE_SIZE_MB is '{setting}'"):
        fetch("k")


def test_records_persist_and_are_not_compiles():
    before = cache.cache_info()
    assert cache.recall(["k"]) is None
    cache.remember(["k"], b"old")
    cache.remember(["k"], b"new")
    cache._memory.clear()
    assert cache.recall(["k"]) == b"new"
    assert cache.cache_info() == before
    assert fetch("k") == b"built"


def test_clear_removes_only_our_files(folder):
    fetch("k", b"old")
    cache.remember(["k"], b"record")
    (folder / "thesis.code").write_text("mine")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["thesis.code"]
    assert cache.cached(["k"], lambda: b"new") == b"new"
    assert cache.recall(["k"]) is None


def test_a_plan_is_not_unpickled_from_a_shared_folder(folder, monkeypatch):
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", (4, 64), "float32")))
    nc.compile(g, target="sm_90")
    cache._memory.clear()
    folder.chmod(0o777)
    before = cache.cache_info().compiles
    planned, make_variant = [], compiler.make_variant
    monkeypatch.setattr(compiler, "make_variant", lambda *a: planned.append(a) or make_variant(*a))
    with pytest.warns(RuntimeWarning, match="other users can write"):
        nc.compile(g, target="sm_90")
    assert planned and cache.cache_info().compiles > before


def test_a_relative_folder_stays_where_it_was_at_import(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NORMC_CACHE_DIR", "kept")
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(os.path.dirname(nc.__file__)))
    start("os.chdir('elsewhere'); cache.cached(['k'], lambda: b'')").communicate()
    assert len(os.listdir("kept")) == 1 and not os.listdir("elsewhere")


@pytest.mark.parametrize(("umask", "mode"), [(0, 0o644), (0o077, 0o600)])
def test_entries_follow_the_umask_but_are_never_writable_by_others(folder, umask, mode):
    old = os.umask(umask)
    try:
        fetch("k")
    finally:
        os.umask(old)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [mode]


def test_another_nvrtc_plans_again(monkeypatch):
    plans, make_variant = [], compiler.make_variant
    monkeypatch.setattr(compiler, "make_variant", lambda *a: plans.append(a) or make_variant(*a))
    g = nc.Graph()
    g.output(g.input("x", (64,), "float32") + 1)
    for release, count in (("old", 1), ("old", 1), ("new", 2)):
        monkeypatch.setattr(nvrtc_library, "release", lambda release=release: release)
        nc.compile(g, target="sm_90")
        assert len(plans) == count


def test_a_symbol_that_prints_as_a_number_has_a_plan_of_its_own():
    def key(shape):
        g = nc.Graph()
        g.output(g.input("x", shape, "float32") + 1)
        return fingerprint(finish(g))

    assert key(("3", 3)) != key((3, "3"))
