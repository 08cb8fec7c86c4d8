"""A plan finishes, with the same bits, on as little of the GPU as one block or cluster needs."""

import contextlib

import pytest
import torch

import normc as nc
from normc.runtime.cuda import Cuda
from normc.runtime.launch import Code, Launch, Pointer
from tests import support
from tests.support import assert_same_bits, randn

S = nc.Schedule()


def one_reduction(x):
    return (nc.layer_norm(x),)


def two_reductions(x):
    y = nc.layer_norm(x)
    return (y / nc.max(nc.abs(y), -1, keepdims=True),)


def ends_in_a_reduction(x):
    y = nc.relu(nc.layer_norm(x))
    return y, nc.sum(y, -1)


def only_a_reduction(x):
    return 2 * x, nc.sum(x, -1)


@pytest.mark.parametrize(
    ("body", "hold"),
    [
        (one_reduction, "shared"),
        (two_reductions, "shared"),
        (two_reductions, "registers"),
        (ends_in_a_reduction, "shared"),
        (only_a_reduction, "memory"),
    ],
)
def test_a_gang_gives_the_same_bits_in_place_however_few_blocks_are_resident(
    body, hold, monkeypatch
):
    schedule = S.template("row").threads(32).rows(1).hold(hold).gang(5)
    fn, x = nc.jit(body, target="emulator", schedule=schedule), randn(7, 2000)
    assert [kernel.source.count("first_ticket(gang)") for kernel in fn.compiled(x).kernels] == [1]
    expected = fn(x)
    torch.testing.assert_close(expected, nc.jit(body, target="numpy")(x), rtol=1e-5, atol=1e-4)
    monkeypatch.setenv("NORMC_EMULATOR_ORDER", "random")
    for resident in (1, 2, 3, 7):
        monkeypatch.setenv("NORMC_EMULATOR_RESIDENT", str(resident))
        y = x.clone()
        for got, wanted in zip(fn(y, out=[y, None][: len(expected)]), expected, strict=True):
            assert_same_bits(got, wanted)


def test_a_gang_updates_running_statistics_once(monkeypatch):
    def body(x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var)

    monkeypatch.setenv("NORMC_EMULATOR_RESIDENT", "2")
    x, mean, var = randn(3, 4, 1000) + 2, torch.zeros(4), torch.ones(4)
    exact = support.running_statistics(x, mean, var)
    y = nc.jit(body, target="emulator", schedule=S.threads(32).rows(1).gang(5))(x, mean, var)
    for got, wanted in zip((y, mean, var), (support.batch_norm(x), *exact), strict=True):
        support.assert_matches(got, wanted)


# Each block takes all of an SM's shared memory, and waits for state[0] as NCCL waits for a peer.
_HOLD = """
extern "C" __global__ void hold(volatile int* state) {
  atomicAdd((int*)state + 1, 1);
  const long long start = clock64();
  while (!state[0] && clock64() - start < 20000000000LL) __nanosleep(1000);
  if (!state[0]) state[2] = 1;
}
"""


@contextlib.contextmanager
def holding(count):
    """Keep so many SMs busy until the work that is launched meanwhile has finished."""
    gpu = torch.cuda.get_device_properties(0)
    backend, side = Cuda(f"sm_{gpu.major}{gpu.minor}", 0), torch.cuda.Stream()
    binary, shared = backend.build(Code("hold", _HOLD, "P")), gpu.shared_memory_per_block_optin
    hold = backend.bind([Launch(binary, (Pointer(0),), count, 1, shared)])
    state, one = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.ones(1, dtype=torch.int32)
    torch.cuda.synchronize()
    hold([state.data_ptr()], [], side.cuda_stream)
    while state.cpu()[1] < count:
        pass
    yield
    state[:1].copy_(one)
    torch.cuda.synchronize()
    assert not state.cpu()[2], "the work waited for the SMs that were held"


def training_step(shape, last=False):
    """A function that runs a default plan forward and backward, and has run once."""
    norm = nc.jit(lambda x, weight: nc.silu(nc.group_norm(x, 32, weight)))
    x, dy = randn(2, *shape, dtype=torch.bfloat16, device="cuda")
    x, dy = map(support.channels_last, (x, dy)) if last else (x, dy)
    weight = randn(shape[1], device="cuda")

    def step():
        leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
        y = norm(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    step()
    return step


GANG = (1, 128, 512, 512)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "last", "held"),
    [(GANG, False, 8), (GANG, False, -1), (GANG, True, 8), ((16, 320, 64, 64), False, 8)],
)
def test_default_plans_finish_beside_a_kernel_that_holds_sms(shape, last, held):
    """-1 leaves one SM, which is enough for a plan with no clusters."""
    step = training_step(shape, last)
    expected = step()
    step()  # so that the allocator has the memory: asking CUDA for more can wait for the GPU
    with holding(held % torch.cuda.get_device_properties(0).multi_processor_count):
        results = step()
    for got, wanted in zip(results, expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [16, 64])
def test_default_plans_run_on_the_stream_of_a_green_context(sms):
    step, green = training_step(GANG), torch.cuda.GreenContext.create(num_sms=sms, device_id=0)
    expected = step()
    torch.cuda.synchronize()
    with torch.cuda.stream(green.Stream()):
        results = step()
        torch.cuda.current_stream().synchronize()
    for got, wanted in zip(results, expected, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_call_follows_earlier_work_in_a_green_context(warm):
    norm = nc.jit(lambda x: nc.layer_norm(x))
    x, new = randn(2, 64, 1000 + warm, device="cuda")
    norm(x) if warm else norm.compiled(x)
    green = torch.cuda.GreenContext.create(num_sms=64, device_id=0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        torch.cuda._sleep(200_000_000)
        y = norm(x.copy_(new))
    finally:
        green.pop_context()
    torch.cuda.synchronize()
    support.assert_matches(y, support.layer_norm(new))
