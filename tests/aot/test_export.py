"""`export` covers every size, writes a whole folder or none, and keeps the user's files."""

import dataclasses
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import normc as nc
from normc.aot import manifest
from normc.aot.folder import publish
from normc.compiler import targets
from normc.emulator.backend import Emulator
from normc.errors import BadValue
from normc.runtime import driver, nvrtc
from normc.runtime.launch import Binary
from tests import support
from tests.aot.c_launcher import STRICT, Launcher, gcc
from tests.support import randn


def rms(width=64):
    g = nc.Graph()
    g.output(nc.rms_norm(g.input("x", ("n", width), "float32"), g.input("w", (width,), "float32")))
    return g


def export(graph, path, **options):
    return nc.export(graph, path, **{"targets": ["sm_90"], "spread": 0, **options})


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def no_nvrtc(monkeypatch):
    """For tests that never run a cubin."""
    monkeypatch.setattr(nvrtc, "build", lambda code, chip, **_: Binary(code, chip.encode(), 32, 0))


@pytest.fixture
def place(monkeypatch, request):
    """The device whose tensors `load` takes. Without a GPU, the emulator runs the sources."""
    if torch.cuda.is_available():
        return "cuda"
    request.getfixturevalue("no_nvrtc")

    class Emulated(Emulator):
        def bind(self, launches):
            built = [dataclasses.replace(x, binary=self.build(x.binary.code)) for x in launches]
            return super().bind(built)

    toolchain = targets.Toolchain(lambda _: targets.chip("sm_90"), lambda *_: Emulated())
    monkeypatch.setitem(targets.TARGETS, "cuda", targets.Target(False, toolchain))
    return "cpu"


def chip_of(place):
    return "cuda" if place == "cuda" else "sm_90"


def test_covered_sizes_get_the_compiled_bits_and_the_others_are_right(tmp_path, place):
    folder = export(rms("d"), tmp_path / "rms", targets=[chip_of(place)], sizes={"n": 8, "d": 64})
    loaded = nc.load(folder)
    for n, d in ((7, 64), (3, 1001), (2, 16), (1, 1), (0, 64), (5, 0)):
        x, w = randn(n, d, device=place), randn(d, device=place, seed=1)
        support.assert_matches(loaded(x, w=w), support.rms_norm(x, w))
    x, w = randn(7, 64, device=place), randn(64, device=place, seed=1)
    support.assert_same_bits(loaded(x, w), nc.compile(rms("d"), target="cuda")(x, w))


def test_a_backward_graph_exports_and_an_empty_batch_has_zero_gradients(tmp_path, place):
    loaded = nc.load(export(nc.vjp(rms()), tmp_path / "back", targets=[chip_of(place)]))
    for n in (9, 0):
        x, w, dy = (
            randn(*s, device=place, seed=i) for i, s in enumerate([(n, 64), (64,), (n, 64)])
        )
        out = (torch.full_like(x, torch.nan), torch.full_like(w, torch.nan))
        exact = support.gradients(support.rms_norm, (x, w), dy)
        for actual, expected in zip(loaded(x, w, dy, out=out), exact, strict=True):
            support.assert_accurate(actual, expected)


def test_a_batch_invariant_backward_is_right_outside_its_classes(tmp_path, place):
    options = {"targets": [chip_of(place)], "sizes": {"n": 8}, "batch_invariant": True}
    folder = export(nc.vjp(rms()), tmp_path / "back", **options)
    (build,) = manifest.read(folder).builds
    assert build.choose({"n": 300}, 132) == build.choose({"n": 2**40}, 132)
    x, w, dy = (
        randn(*s, device=place, seed=i) for i, s in enumerate([(300, 64), (64,), (300, 64)])
    )
    loaded, exact = nc.load(folder), support.gradients(support.rms_norm, (x, w), dy)
    dx, dw = loaded(x, w, dy)
    support.assert_accurate(dx, exact[0])
    support.assert_accurate(dw, exact[1])
    support.assert_same_bits(loaded(x[:8], w, dy[:8])[0], dx[:8])


@pytest.mark.usefixtures("no_nvrtc")
class TestWithoutRunning:
    def test_it_needs_no_gpu_and_is_reproducible(self, tmp_path, monkeypatch):
        monkeypatch.setattr(driver, "api", None)
        first, second = (nc.export(rms(), tmp_path / k / "rms", spread=1) for k in "ab")
        assert contents(first) == contents(second)
        assert [b.chip for b in manifest.read(first).builds] == ["sm_80", "sm_86", "sm_90"]

    def test_the_spread_holds_distinct_classes_and_ends_with_any_size(self, tmp_path):
        (build,) = manifest.read(export(rms(), tmp_path / "rms", spread=3)).builds
        chosen = [build.choose({"n": n}, 1) for n in (0, 32, 64, 128, 2**30)]
        assert len(set(chosen)) == 5
        assert not chosen[0].steps and chosen[-1] is build.variants[-1]

    def test_the_spread_serves_a_count_of_tokens_that_is_no_multiple(self, tmp_path):
        g = nc.Graph()
        table, rows = g.input("table", (9, 64), "float16"), g.input("rows", ("n",), "int64")
        x, cache = g.input("x", ("n", 64), "float16"), g.input("cache", (99, 64), "float16")
        nc.scatter(cache, rows, nc.rope(x, *table[rows].chunk(2, -1), interleaved=True))
        (build,) = manifest.read(export(g, tmp_path / "rope", spread=2)).builds
        assert all(build.choose({"n": n}, 132) is not build.variants[-1] for n in range(1, 65))

    def test_the_spread_serves_an_odd_batch_where_vectors_run_along_the_batch(self, tmp_path):
        g = nc.Graph()
        g.output(nc.batch_norm(g.input("x", ("n", 3), "float16")))
        (build,) = manifest.read(export(g, tmp_path / "norm", spread=2)).builds
        assert all(build.choose({"n": n}, 132) is not build.variants[-1] for n in range(2, 65))

    def test_a_class_also_serves_the_sizes_below_it(self, tmp_path):
        folder = export(rms(), tmp_path / "rms", sizes=[{"n": 2**20}, {"n": 1024}])
        (build,) = manifest.read(folder).builds
        assert build.choose({"n": 64}, 132).steps == build.choose({"n": 1024}, 132).steps

    def test_a_smaller_card_runs_the_same_gang(self, tmp_path):
        g = nc.Graph()
        g.output(nc.layer_norm(g.input("x", (2, 1 << 22), "float16")))
        (build,) = manifest.read(
            export(g, tmp_path / "wide", schedule=nc.Schedule().gang(128))
        ).builds
        (step,) = build.choose({}, 1).steps
        assert "gang_all_reduce<" in step.code.source and not step.cooperative

    def test_batch_invariance_holds_at_every_size(self, tmp_path):
        folder = export(rms("d"), tmp_path / "rms", spread=3, batch_invariant=True)
        (build,) = manifest.read(folder).builds
        assert len({build.choose({"n": n, "d": 64}, 1) for n in (1, 64, 2**30)}) == 1

    def test_a_batch_invariant_backward_takes_any_number_of_rows(self, tmp_path):
        folder = export(nc.vjp(rms()), tmp_path / "rms", batch_invariant=True)
        (build,) = manifest.read(folder).builds
        steps = build.choose({"n": 2**30}, 132).steps
        assert [step.role for step in steps] == ["persistent", "combine"]

    def test_a_batch_invariant_class_has_the_compiled_kernels_for_any_batch(self, tmp_path):
        sizes = {"n": 8, "d": 64}
        folder = export(rms("d"), tmp_path / "rms", sizes=sizes, batch_invariant=True)
        (step,) = manifest.read(folder).builds[0].choose({"n": 2**20, "d": 64}, 132).steps
        (kernel,) = nc.compile(rms("d"), target="sm_90", sizes=sizes, batch_invariant=True).kernels
        assert "LANES = 32;" in step.code.source and "LANES = 32;" in kernel.source

    def test_every_variant_follows_the_schedule_or_nothing_is_exported(self, tmp_path):
        held = nc.Schedule().hold("registers").threads(96)
        with pytest.raises(BadValue, match=r"schedule: hold.* would. An export takes any size"):
            export(rms("d"), tmp_path / "rms", schedule=held, sizes={"n": 64, "d": 64})
        assert not (tmp_path / "rms").exists()
        folder = export(nc.vjp(rms()), tmp_path / "rms", schedule=held, sizes={"n": 64})
        leads = [v.steps[0] for v in manifest.read(folder).builds[0].variants]
        assert {step.threads for step in leads} == {96}
        assert all("registers" in repr(step.schedule) for step in leads if step.role != "map")

    def test_names_stay_text(self, tmp_path):
        g, size = nc.Graph(), "*/ n\n#error"
        names = ("int", "a b", "a-b", "a_b_2", '"; \\', "größe", "../x")
        g.output(sum(g.input(name, (size,), "float32") for name in names) * g.scalar("NULL"))
        folder = export(g, tmp_path / "1 cuda.h */")
        gcc(*STRICT, "-fsyntax-only", *folder.glob("*.c"))
        program = nc.load(folder).program
        assert ([node.name for node in program.arrays], program.symbols) == ([*names], (size,))

    def test_a_graph_with_no_symbols_has_a_launcher_too(self, tmp_path):
        g = nc.Graph()
        g.output(nc.layer_norm(g.input("x", (4, 32), "float16")))
        gcc(*STRICT, "-fsyntax-only", export(g, tmp_path / "fixed") / "nc_fixed.c")

    def test_an_export_or_an_empty_folder_is_replaced_whole(self, tmp_path):
        (folder := tmp_path / "rms").mkdir()
        export(rms(), folder, targets=["sm_80"])
        next(folder.rglob("*.cubin")).write_bytes(b"damaged")
        (tmp_path / "link").symlink_to(folder)
        export(rms(), tmp_path / "link")
        assert {path.name for path in tmp_path.iterdir()} == {"rms", "link"}
        assert (tmp_path / "link").is_symlink() and not (folder / "sm_80").exists()

    @pytest.mark.parametrize(
        ("exported", "name", "message"),
        [
            (False, "notes.txt", "is not a normc export"),
            (False, "manifest.json", "is not a normc export"),
            (True, "main.c", "main.c is not part of the export"),
            (True, "sm_90/mine.cubin", "mine.cubin is not part of the export"),
            (True, "nc_rms.c", "nc_rms.c has been edited"),
        ],
    )
    def test_the_users_files_are_never_overwritten(self, tmp_path, exported, name, message):
        folder = tmp_path / "rms"
        export(rms(), folder) if exported else folder.mkdir()
        (folder / name).write_text("{}")
        before = contents(tmp_path)
        for path, expected in ((folder, message), (folder / name, "Not a directory")):
            with pytest.raises(BadValue, match=expected):
                export(rms(), path)
        assert contents(tmp_path) == before

    @pytest.mark.parametrize("before", ["an export", "empty", "absent"])
    @pytest.mark.parametrize("step", ["write_bytes", "rename"])
    @pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
    def test_a_failure_at_any_step_changes_nothing(self, tmp_path, before, step, error):
        folder, real = tmp_path / "rms", getattr(Path, step)
        files = {
            p.as_posix(): data for p, data in contents(export(rms(32), tmp_path / "a")).items()
        }
        if before != "absent":
            export(rms(), folder, targets=["sm_80"]) if before == "an export" else folder.mkdir()
        expected = contents(tmp_path), set(tmp_path.rglob("*"))
        for fatal in range(len(files) + len(contents(folder)) * (step == "rename")):
            calls = itertools.count()

            def failing(path, other, calls=calls, fatal=fatal):
                if next(calls) == fatal:
                    raise error
                return real(path, other)

            with mock.patch.object(Path, step, failing), pytest.raises((BadValue, type(error))):
                publish(folder, files)
            assert (contents(tmp_path), set(tmp_path.rglob("*"))) == expected

    def test_the_folder_itself_is_kept(self, tmp_path, monkeypatch):
        (folder := tmp_path / "rms").mkdir(mode=0o700)
        before = folder.stat()
        monkeypatch.chdir(folder)
        for width in (64, 32):
            export(rms(width), ".")
            assert f"{width}]" in repr(nc.load(".")) and Path("nc_rms.h").exists()
            assert (
                os.path.samestat(folder.stat(), before) and folder.stat().st_mode == before.st_mode
            )

    def test_the_parent_of_a_link_is_the_systems(self, tmp_path):
        (tmp_path / "far/inner").mkdir(parents=True)
        (tmp_path / "link").symlink_to("far/inner")
        assert export(rms(), tmp_path / "link/../rms") == tmp_path / "far/rms"

    def test_what_a_killed_export_left_is_cleared(self, tmp_path):
        expected = contents(folder := export(rms(), tmp_path / "rms"))
        (folder / ".normc-export/new").mkdir(parents=True)
        (folder / ".normc-export/new/nc_rms.h").write_text("half")
        assert contents(export(rms(), folder)) == expected

    def test_exports_into_one_folder_take_turns(self, tmp_path):
        graphs = [rms(32), rms(64)]
        whole = [contents(export(g, tmp_path / str(i) / "rms")) for i, g in enumerate(graphs)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda g: export(g, tmp_path / "rms"), graphs * 4))
        assert contents(tmp_path / "rms") in whole

    def test_it_can_be_moved(self, tmp_path):
        moved = shutil.move(export(rms(), tmp_path / "rms"), tmp_path / "elsewhere")
        assert manifest.read(moved).name == "nc_rms"

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"targets": "sm_90"}, "targets: got 'sm_90', expected a list"),
            ({"targets": []}, "one or more of cuda, sm_75"),
            ({"targets": ["numpy"]}, "targets: got"),
            ({"sizes": {"m": 1}}, "sizes: got 'm'"),
            ({"sizes": [3]}, "sizes: got int"),
            ({"spread": -1}, "spread: got -1"),
            ({"path": None}, "path: got None"),
            ({"path": ""}, "path: got ''"),
        ],
    )
    def test_bad_options_are_named(self, tmp_path, options, message):
        with pytest.raises(nc.NormcError, match=message):
            export(rms(), **{"path": tmp_path / "rms", **options})
        assert not any(tmp_path.iterdir())


def serving():
    g = nc.Graph()
    q, k = g.input("q", ("n", 2, 32), "float32"), g.input("k", ("n", 1, 32), "float32")
    table, positions = g.input("table", (9, 32), "float32"), g.input("positions", ("n",), "int64")
    cos, sin = table[positions][:, None].chunk(2, -1)
    for x in (q, k):
        x[...] = nc.rope(nc.rms_norm(x), cos, sin)
    g.output(nc.pad(k, [(2, 0), (0, 0), (0, 0)]))
    return g


def test_it_runs_in_place_on_rows_with_gaps(tmp_path, place):
    folder = export(serving(), tmp_path, row_strides=["q", "k"])
    assert manifest.parse(folder)["version"] == 3
    fn, table = nc.load(folder), randn(9, 32, device=place)
    for rows, heads in ((5, 4), (1, 3), (0, 3), (70, 7)):
        positions, found = torch.arange(rows, device=place) % 9, []
        for function in (fn, nc.compile(serving(), target="numpy")):
            qkv = randn(rows, heads, 32, device=place if function is fn else "cpu")
            y = function(qkv[:, :2], qkv[:, 2:3], table.to(qkv.device), positions.to(qkv.device))
            found.append((qkv.cpu(), y.cpu()))
        torch.testing.assert_close(*found)
    odd = torch.zeros(2, 65, device=place)[:, :64].unflatten(1, (2, 32))
    with pytest.raises(BadValue, match="q: got the row stride 65"):
        fn(odd, torch.zeros(2, 1, 32, device=place), table, positions[:2])


def test_the_launcher_takes_row_strides(tmp_path, no_nvrtc):
    folder = export(serving(), tmp_path / "model", row_strides=["q", "k"])
    c = Launcher(manifest.read(folder), folder, tmp_path)
    good = {"in_q": 1 << 40, "in_k": (1 << 40) + 256, "stride_in_q": 128, "stride_in_k": 128}
    good |= {"in_table": 2 << 40, "in_positions": 3 << 40, "out_0": 4 << 40, "n_n": 5}
    good |= {"scratch": 5 << 40, "scratch_bytes": 1 << 20}
    assert c.load() == 0 and c.launch(**good) == 0 and c.log
    for changes, code in (
        ({"in_k": (1 << 40) + 128}, "OVERLAP"),
        ({"in_k": (1 << 40) + 448}, "OVERLAP"),
        ({"stride_in_k": 96}, "OVERLAP"),
        ({"stride_in_q": 32}, "BAD_SIZE"),
        ({"stride_in_q": -128}, "BAD_SIZE"),
        ({"stride_in_q": 130}, "MISALIGNED"),
    ):
        assert c.launch(**good | changes) == c.codes[code]
    assert all("row stride" in c.error_string(c.codes[x]) for x in ("BAD_SIZE", "MISALIGNED"))
