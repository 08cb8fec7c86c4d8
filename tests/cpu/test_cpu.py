"""Native CPU kernels: their arithmetic on each instruction set, their plans and their threads."""

import math
import os
import platform
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import normc as nc
from normc.codegen import helpers
from normc.compiler import targets
from normc.cpu import codegen
from normc.cpu import runtime as cpu
from normc.ir.dtypes import DTYPES
from normc.ir.ops import OPS
from normc.runtime import hostcc
from tests import support
from tests.cases.norms import NORMS, assert_trains, train
from tests.support import assert_matches, assert_same_bits, randn

pytestmark = pytest.mark.skipif(not hostcc.compiler(), reason="needs a C++ compiler")


@pytest.fixture(params=["", "-mno-avx512f", "-mno-avx"], ids=["native", "avx2", "sse2"])
def instruction_set(request, monkeypatch):
    native = cpu.instruction_set()
    if request.param and platform.machine() != "x86_64":
        pytest.skip("needs x86")
    monkeypatch.setenv("CXX", " ".join([*hostcc.compiler(), request.param]))
    if request.param and cpu.instruction_set() == native:
        pytest.skip("is the native one")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def both(function, *arrays):
    with np.errstate(all="ignore"):
        return [nc.jit(function, target=target)(*arrays) for target in ("cpu", "numpy")]


def run_python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-W", "always::RuntimeWarning", "-c", textwrap.dedent(script)],
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")


def test_every_narrow_value_is_read_exactly(instruction_set):
    codes = np.arange(2**16, dtype=np.uint16)
    arrays = [codes.astype(f"u{DTYPES[name].itemsize}").view(DTYPES[name].numpy) for name in NARROW]
    for got, wanted in zip(
        *both(lambda *xs: [x.astype("float32") for x in xs], *arrays), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


def test_casts_round_ties_subnormals_and_overflows_as_the_interpreter_does(instruction_set):
    steps = np.arange(2**20, dtype=np.uint32) << 12  # every tie of every narrow dtype
    x = np.concatenate([steps - 1, steps, steps + 1]).view(np.float32)
    for got, wanted in zip(*both(lambda x: [x.astype(name) for name in NARROW], x), strict=True):
        np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


def test_functions_are_accurate_from_subnormals_to_infinity(instruction_set):
    ulps = {"exp": 2, "log": 3, "tanh": 4, "erf": 5, "sigmoid": 3, "softplus": 6, "round": 0}
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 2000), np.linspace(0, 100, 8001), [math.inf]])
    x = np.concatenate([sizes, -sizes, [math.nan]]).astype(np.float32)
    results = nc.jit(lambda x: [x._apply(op) for op in ulps], target="cpu")(x)
    for (op, allowed), got in zip(ulps.items(), results, strict=True):
        with np.errstate(all="ignore"):
            exact = OPS[op].numpy(np, x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, exact, rtol=allowed * 2.0**-23, atol=2.0**-126, err_msg=op)


@pytest.mark.parametrize(("name", "dtype"), [("group-last", "bfloat16"), ("layer", "float64")])
def test_ragged_norms_train_on_each_instruction_set(name, dtype, instruction_set):
    norm = NORMS[name]
    operands = norm.operands((3, 22, 5, 37), "cpu", getattr(torch, dtype))
    assert_trains(norm.jit("cpu"), norm.reference, operands, norm.output_gradient(operands[0]))


@pytest.mark.parametrize(("period", "width"), [(2, 70), (4, 36)])
def test_neighbours_are_reversed_and_repeated_within_a_vector(period, width, instruction_set):
    def function(x, table):
        runs = nc.rms_norm(x).unflatten(-1, (-1, period))
        signs = nc.where(nc.concatenate([runs[..., :1], runs[..., 1:]], -1) > 0, 1.0, -1.0)
        return signs + runs[..., ::-1] * table[..., None]

    given = [support.randn(5, n, dtype=torch.bfloat16) for n in (width, width // period)]
    fn = nc.jit(function, target="cpu")
    torch.testing.assert_close(fn(*given), nc.jit(function, target="numpy")(*given))
    assert all(f"{how}<{period}>" in fn.compiled(*given).source for how in ("reversed", "repeated"))


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, support.channels_last])
def test_an_outlier_in_the_first_place_costs_no_accuracy(arrange):
    x = randn(2, 16, 4096)
    x[..., 0] = 1000
    y = nc.jit(lambda x: nc.instance_norm(x), target="cpu")(arrange(x))
    support.assert_accurate(y, support.instance_norm(x))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("layer", (700, 300)), ("group-last", (1, 32, 150, 150)), ("batch", (9, 6, 70, 70))],
)
def test_the_bits_do_not_depend_on_the_thread_count(name, shape, threads):
    norm = NORMS[name]
    fn, operands = norm.jit("cpu"), norm.operands(shape, "cpu")
    dy = norm.output_gradient(operands[0])
    threads(1)
    first = assert_trains(fn, norm.reference, operands, dy)
    for count in (2, 3, 7):
        threads(count)
        for got, wanted in zip(train(fn, operands, dy), first, strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("name", ["group", "group-last"])
def test_a_large_sample_has_the_same_bits_alone_and_in_a_batch(name):
    norm = NORMS[name]
    x, *parameters = norm.operands((9, 6, 150, 150), "cpu")
    dy, together, alone = (
        norm.output_gradient(x),
        *(norm.jit("cpu", batch_invariant=True) for _ in "ab"),
    )
    y, dx, _, _ = train(together, (x, *parameters), dy)
    y_alone, dx_alone, _, _ = train(alone, (x[-1:].clone(), *parameters), dy[-1:].clone())
    assert_same_bits(y_alone, y[-1:])
    assert_same_bits(dx_alone, dx[-1:])


@pytest.mark.parametrize(
    ("name", "shape", "kinds"),
    [
        ("layer", (512, 768), ["row"]),
        ("group", (16, 64, 32, 32), ["row"]),
        ("group-last", (16, 64, 32, 32), ["column"]),
        ("channel", (16, 96, 28, 28), ["column"]),
        ("group-last", (1, 64, 256, 256), ["column0", "combine1", "map2"]),
    ],
)
def test_plans_follow_the_strides_and_split_only_to_find_work_for_threads(name, shape, kinds):
    norm = NORMS[name]
    kernels = norm.jit("cpu").compiled(*norm.operands(shape, "cpu")).kernels
    assert [kernel.name.rpartition("_")[2] for kernel in kernels] == kinds


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_an_input_may_have_any_name_that_a_kernel_uses(layout):
    def compiled(names):
        g = nc.Graph()
        x, weight = (
            g.input("x", (2, 6, 30, 30), "float32", layout=layout),
            g.input("w", (6,), "float32"),
        )
        extra = sum(g.scalar(name) for name in names)
        g.output(nc.where(x > 0, nc.group_norm(x, 2, weight), extra))
        return nc.compile(g, target="cpu")

    kernel = compiled(["scalar"]).source.partition('extern "C"')[2].partition("// Helpers")[0]
    names = sorted(set(re.findall(r"\b[a-z]+\b", kernel)) - {"x", "w", "out"})
    x = randn(2, 6, 30, 30)
    x = support.channels_last(x) if layout == "channels_last" else x
    y = compiled(names)(x, torch.ones(6), *[1.0] * len(names))
    assert_matches(y, support.group_norm(x, 2).where(x > 0, len(names)))


def test_the_kernel_comes_before_its_helpers_and_only_those_that_it_uses():
    source = nc.jit(lambda x: nc.silu(nc.rms_norm(x)), target="cpu").compiled(randn(4, 9)).source
    above, below = source.split("// Helpers")
    assert 'extern "C"' in above and "V silu(V x);" in above and "V silu(V x) {" in below
    assert "gelu" not in source and "Moments" not in source


def test_every_helper_can_be_declared_ahead_of_a_kernel(instruction_set):
    names = [helper.name for header in codegen._HEADERS for helper in helpers.defined(header)]
    kernel = f"#if 0\n{' '.join(names)}\n#endif"
    assert hostcc.build(
        codegen.with_helpers([kernel], cpu.instruction_set().vector_bytes // 4), ["-w"]
    )


def test_a_gpu_schedule_changes_nothing():
    def source(**options):
        return (
            nc.jit(lambda x: nc.rms_norm(x), target="cpu", **options).compiled(randn(4, 9)).source
        )

    assert source(schedule=nc.Schedule().threads(256).cluster(4), tune=True) == source()


def test_several_python_threads_share_a_function():
    fn, x = nc.jit(lambda x: nc.layer_norm(x), target="cpu"), randn(700, 300)
    assert_matches(fn(x), support.layer_norm(x))
    expected, start = [fn(x * (i + 1)) for i in range(3)], threading.Barrier(3, timeout=60)

    def work(i):
        start.wait()
        return all(torch.equal(fn(x * (i + 1)), expected[i]) for _ in range(5))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_work_without_openmp_beside_it_and_after_a_fork():
    script = """
        import os, signal, sys
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, normc as nc

        fn = nc.jit(lambda x: nc.layer_norm(x), target="cpu")
        x = np.random.default_rng(0).standard_normal((700, 300), np.float32)

        def new_threads():
            before = len(os.listdir("/proc/self/task"))
            assert (fn(x) == expected).all()
            return len(os.listdir("/proc/self/task")) - before

        def in_a_child(wanted):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(new_threads() != wanted)
            assert os.waitpid(child, 0)[1] == 0

        expected = fn(x)
        os.environ["OMP_NUM_THREADS"] = "3"
        assert new_threads() == 2 and "torch" not in sys.modules
        in_a_child(2)

        import torch
        torch.set_num_threads(5)
        torch.ones(2**20).sum()
        assert new_threads() == 0
        in_a_child(4)

        del sys.modules["torch"]
        if not (child := os.fork()):  # where callers contend for the pool
            with ThreadPoolExecutor(3) as pool:
                os._exit(not all(pool.map(lambda _: (fn(x) == expected).all(), range(300))))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, OMP_NUM_THREADS="1")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of an earlier fork")
def test_threads_work_in_a_child_that_was_forked_before_the_import():
    script = """
        import os, signal, torch

        torch.set_num_threads(2)
        x = torch.ones(700, 300)
        x.sum()  # starts OpenMP's threads, which the child lacks
        if not (child := os.fork()):
            signal.alarm(60)
            import normc as nc

            os._exit(int((nc.jit(lambda x: x + 1, target="cpu")(x.numpy()) != 2).any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script)


@pytest.mark.parametrize("own_pool", [False, True])
def test_every_thread_treats_denormals_as_the_caller_does(own_pool, monkeypatch):
    monkeypatch.setattr(cpu, "_forked", own_pool)
    monkeypatch.setattr(cpu, "_threads", lambda: 3)
    fn, x = nc.jit(lambda x: x * x, target="cpu"), np.full((2000, 300), 1e-20, np.float32)
    assert fn(x).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("cannot flush denormals")
    try:
        flushed = fn(x)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any() and fn(x).all()


def test_fast_math_in_cxx_changes_no_value(monkeypatch):
    monkeypatch.setenv("CXX", " ".join([*hostcc.compiler(), "-ffast-math"]))
    fn = nc.jit(lambda x: nc.where(x != x, 1.0, 0.0), target="cpu")
    assert fn(np.float32([np.nan, 2])).tolist() == [1, 0]


def test_a_bad_thread_count_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(nc.NormcError, match="OMP_NUM_THREADS is 'many'"):
        nc.jit(lambda x: nc.layer_norm(x), target="cpu")(np.ones((700, 300), np.float32))


def test_without_a_compiler_the_interpreter_runs_with_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    targets._warn_of_no_compiler.cache_clear()
    x = randn(3, 5)
    with pytest.warns(RuntimeWarning, match="no-such-compiler.*interpreter") as caught:
        for name in ("layer_norm", "rms_norm"):
            fn = nc.jit(getattr(nc, name), target="cpu")
            assert_matches(fn(x), getattr(support, name)(x))
            assert fn.compiled(x).target == "numpy"
    assert [warning.filename for warning in caught] == [__file__]
