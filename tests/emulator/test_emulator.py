"""The emulator runs right kernels rightly, and shows the bugs planted in wrong ones."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from normc.emulator import backend as emulator
from normc.emulator.backend import Emulator
from normc.errors import BackendError, BadValue
from normc.runtime.launch import Code, Launch, Pointer, Scalar
from tests import sanitize


def run(body, x=None, *, blocks=1, threads=64, shared=256, **options):
    """Run a kernel body that has `x`, `y`, `counter`, shared `s` and thread `t`; return y."""
    source = f"""extern "C" __global__ void __launch_bounds__(1024)
    k(const float* __restrict__ x, float* y, unsigned* counter) {{
      float* s = (float*)shared_memory();
      const int t = threadIdx.x, b = blockIdx.x;
      {body}
    }}"""
    x = np.arange(blocks * threads, dtype=np.float32) if x is None else x
    y, counter = np.zeros_like(x), np.full(8, 99, np.uint32)
    binary = Emulator().build(Code("k", source, "PPP"))
    args = (Pointer(0), Pointer(1), Pointer(2))
    launch = Launch(binary, args, blocks, threads, shared, clear=(Pointer(2), 32), **options)
    Emulator().bind([launch])([array.ctypes.data for array in (x, y, counter)], [], 0)
    return y


@pytest.fixture(params=["forward", "reverse", "random"])
def order(request, monkeypatch):
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", request.param)


BLOCK_SUM = """
float sum = x[b * blockDim.x + t];
#pragma unroll
for (int m = 16; m; m /= 2) sum += __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(sum), m));
if (t % 32 == 0) s[t / 32] = sum;
__syncthreads();
y[b * blockDim.x + t] = s[0] + s[1];
"""
BLOCK_SUMS = np.repeat(np.arange(192).reshape(3, 64).sum(1), 64)

CLUSTER_SWAP = """
s[t] = x[b * 64 + t];
cluster_arrive(); cluster_wait();
y[b * 64 + t] = *cluster_peer(s + t, (b + 1) % 2);
cluster_arrive(); cluster_wait(); // last
"""
SWAPPED = np.arange(256).reshape(2, 2, 64)[:, ::-1].ravel()

TWO_COPIES = """
copy_async<4>(s + t, x + t); commit_copies();
copy_async<4>(s + 64 + t, t % 2 ? x + t : x); commit_copies();
"""


def test_valid_block_sum(order):
    np.testing.assert_array_equal(run(BLOCK_SUM, blocks=3), BLOCK_SUMS)


def test_valid_cluster_swap(order):
    np.testing.assert_array_equal(run(CLUSTER_SWAP, blocks=4, cluster=2), SWAPPED)


def test_valid_gang_swap(order):
    body = """
    y[b * 64 + t] = x[b * 64 + t];
    gang_signal(counter + b / 2); gang_wait(counter + b / 2, 128, true);
    float other = y[(b ^ 1) * 64 + t];
    gang_signal(counter + 4 + b / 2); gang_wait(counter + 4 + b / 2, 128, true);
    y[b * 64 + t] = other;
    """
    np.testing.assert_array_equal(run(body, blocks=4, gang=2), SWAPPED)


def test_valid_async_copies_zero_fill(order):
    y = run(TWO_COPIES + "wait_copies<0>(); y[t] = s[t] + s[64 + t];", shared=512)
    np.testing.assert_array_equal(y, np.arange(64) * (1 + np.arange(64) % 2))


def test_valid_early_return_does_not_block(order):
    body = """
    if (t >= 40) return;
    s[t] = x[t]; __syncthreads();
    y[t] = s[39 - t] + __shfl_sync(~0u, t, 1);
    """
    t = np.arange(40)
    np.testing.assert_array_equal(run(body)[:40], 39 - t + t // 32 * 32 + 1)


def test_arguments_of_every_type_and_launches_in_order():
    source = """extern "C" __global__ void k(double* y, int i, long long q, float f, double d) {
      if (threadIdx.x == 0) y[0] = y[-1] + i, y[1] = q, y[2] = f, y[3] = d + gridDim.x;
    }"""
    binary = Emulator().build(Code("k", source, "Piqfd"))
    launches = [
        Launch(binary, (Pointer(0, 8), -3, 2**40, Scalar(1), 0.5), 1, 32),
        Launch(binary, (Pointer(0, 40), 1, -1, 2, Scalar(0)), 1, 32),
    ]
    y = np.zeros(9)
    Emulator().bind(launches)([y.ctypes.data], [0.25, 0.1], 0)
    assert y.tolist() == [0, -3, 2**40, float(np.float32(0.1)), 1.5, 2.5, -1, 2, 1.25]


def test_wrong_parameter_types_do_not_build():
    with pytest.raises(BackendError, match="params does not match"):
        Emulator().build(Code("k", 'extern "C" __global__ void k(int n) {}', "q"))


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(lambda _: run(BLOCK_SUM, blocks=3), range(32)):
            np.testing.assert_array_equal(y, BLOCK_SUMS)


def test_portable_context_switch(monkeypatch):
    monkeypatch.setattr(emulator, "_FLAGS", (*emulator._FLAGS, "-DNORMC_UCONTEXT"))
    monkeypatch.setattr(emulator, "_scheduler", emulator._scheduler.__wrapped__)
    np.testing.assert_array_equal(run(CLUSTER_SWAP, blocks=4, cluster=2), SWAPPED)


def elementwise(statement, x):
    return run(f"for (int i = t; i < {x.size}; i += 64) {{ {statement}; }}", x)


def test_every_half_converts_exactly():
    bits = np.arange(2**16, dtype=np.uint16)
    y = elementwise("y[i] = half_to_float(x[i])", bits.astype(np.float32))
    np.testing.assert_array_equal(y, bits.view(np.float16).astype(np.float32))


@pytest.mark.parametrize(
    ("pack", "dtype"), [("pack_half2", np.float16), ("pack_bfloat2", ml_dtypes.bfloat16)]
)
def test_packing_rounds_to_nearest_even(pack, dtype):
    # Every tie of both formats, and its two neighbours.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    y = elementwise(f"((unsigned*)y)[i] = {pack}(x[i], -x[i])", x)
    with np.errstate(all="ignore"):
        expected = np.stack([x, -x], axis=1).astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(y.view(dtype).astype(np.float32), expected.ravel())


def test_maths_and_bit_twins():
    cases = {
        "fast_exp2(3)": 8,
        "fast_exp2(-130)": 0,
        "fast_rcp(-1e-40f)": -np.inf,
        "fast_rcp(3e38f)": 0,
        "max_nan(s[0], 1)": np.nan,
        "min_nan(1, s[0])": np.nan,
        "fmax(s[0], 1.0f) + max_nan(1, 2) + min_nan(4, 8)": 7,
        "rsqrt(0.25f) + fma(2.0, 3.0, 4.0) + rintf(2.5f)": 14,
        "sizeof(exp(1.0f)) * 10 + sizeof(erf(1.0))": 48,
        "isnan(s[0]) + isinf(log(0.0)) + isinf(1.0f)": 2,
        "__funnelshift_r(0x12340000, 0x56, 48)": 0x561234,
        "min(-1, 2) + max(1LL << 33, 0LL) / (1LL << 30)": 7,
    }
    y = run("".join(f"y[{i}] = {expression};" for i, expression in enumerate(cases)))
    np.testing.assert_array_equal(y[: len(cases)], list(cases.values()))


def test_missing_barrier_reads_garbage(order):
    assert np.isnan(run(BLOCK_SUM.replace("__syncthreads();", ""), blocks=3)).any()


def test_order_decides_a_race(monkeypatch):
    winners = []
    for name in ("forward", "reverse"):
        monkeypatch.setenv("NORMC_EMULATOR_ORDER", name)
        winners.append(run("*y = b * 64 + t;", blocks=2)[0])
    assert winners == [127, 0]
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", "sideways")
    with pytest.raises(BadValue, match="NORMC_EMULATOR_ORDER is 'sideways'"):
        run("*y = b * 64 + t;")


def test_copy_lands_only_when_a_wait_covers_it():
    y = run(TWO_COPIES + "wait_copies<1>(); y[t] = t < 32 ? s[t] : s[64 + t];", shared=512)
    np.testing.assert_array_equal(y, [*range(32), *[np.nan] * 32])


WITHOUT_LAST_BARRIER = CLUSTER_SWAP.replace("cluster_arrive(); cluster_wait(); // last", "")


def test_missing_last_cluster_barrier_reads_garbage(order):
    assert np.isnan(run(WITHOUT_LAST_BARRIER, blocks=4, cluster=2)).any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 32) __syncthreads();\nelse __syncthreads();", "mismatched barriers"),
        ("if (t % 2) __syncthreads(); else __shfl_sync(~0u, 0, 0);", "deadlock at a shuffle"),
        ("gang_signal(counter); while (!gang_wait(counter, 129, true));", "deadlock at gang_wait"),
        ("cluster_wait();", "cluster_wait without cluster_arrive"),
        ("cluster_arrive(); cluster_arrive();", "cluster_arrive twice"),
        ("cluster_peer(s, 2);", "no block has rank 2"),
        ("*cluster_peer(s, 1 - b) = 1;", "after the block had exited"),
        ("s[t + 1] = 0;", "written past its end"),
        ("copy_async<16>(s, x + 1);", "misaligned copy_async"),
        ("copy_async<16>(s + 64, x);", "outside shared memory"),
        (
            "struct __align__(16) V { float v[4]; }; *(V*)y = *(const V*)(x + 1);",
            "misaligned access at line 5",
        ),
    ],
)
def test_planted_bug_raises_and_the_next_launch_works(body, message, monkeypatch):
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", "forward")
    with pytest.raises(BackendError, match=message):
        run(body, blocks=2, cluster=2)
    np.testing.assert_array_equal(run(BLOCK_SUM, blocks=3), BLOCK_SUMS)


@pytest.mark.parametrize(
    "shape",
    [{"threads": 2048}, {"blocks": 0}, {"blocks": 3, "cluster": 2}, {"shared": 2**20}],
    ids=str,
)
def test_launch_that_a_gpu_would_refuse(shape):
    with pytest.raises(BackendError, match="would refuse"):
        run(BLOCK_SUM, **shape)


def test_sanitizers_without_their_runtime_say_so(monkeypatch):
    monkeypatch.setenv("NORMC_EMULATOR_SANITIZE", "1")
    with pytest.raises(BackendError, match="LD_PRELOAD"):
        run(BLOCK_SUM)


def test_sanitizers_pass_right_kernels():
    result = sanitize.run_pytest(__file__, "-k", "test_valid_ and random")
    assert result.returncode == 0, result.stdout
    assert "5 passed" in result.stdout


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("y[t] = x[1024 + t];", "heap-buffer-overflow"),
        ("y[t] = s[t + 1];", "heap-buffer-overflow"),
        ("copy_async<16>(s, x + 1024);", "heap-buffer-overflow"),
        ("y[t] = *(const double*)(x + 1);", "misaligned address"),
        (WITHOUT_LAST_BARRIER, "use-after-poison"),
    ],
    ids=["global", "shared", "copy", "misaligned", "exited peer"],
)
def test_sanitizers_catch_planted_bug(body, report):
    source = f"""extern "C" __global__ void k(const float* x, float* y) {{
      float* s = (float*)shared_memory();
      const int t = threadIdx.x, b = blockIdx.x;
      {body}
    }}"""
    result = sanitize.run_snippet(f"""
import ctypes
from normc.emulator.backend import Emulator
from normc.runtime.launch import Code, Launch, Pointer
x, y = (ctypes.c_float * 1024)(), (ctypes.c_float * 1024)()
binary = Emulator().build(Code("k", {source!r}, "PP"))
launch = Launch(binary, (Pointer(0), Pointer(1)), 2, 64, shared=256, cluster=2)
Emulator().bind([launch])([ctypes.addressof(x), ctypes.addressof(y)], [], 0)
""")
    assert result.returncode != 0
    assert report in result.stdout
