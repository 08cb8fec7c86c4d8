"""Launching in the caller's context: its stream, its graph capture, its device and its thread."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import normc as nc
from normc.codegen.cuda import with_helpers
from normc.runtime.cuda import Cuda
from normc.runtime.launch import Code, Launch, Pointer
from tests import support
from tests.cases.norms import NORMS, SHAPE, SPLIT_SHAPE, assert_trains, for_norms, stall, train
from tests.support import assert_matches, assert_same_bits, randn

pytestmark = pytest.mark.gpu

for_small_and_split = pytest.mark.parametrize("shape", [SHAPE, SPLIT_SHAPE], ids=["small", "split"])


def _assert_same_results(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted)


@for_norms()
@for_small_and_split
def test_a_captured_training_step_follows_new_inputs(norm, shape):
    fn, operands = norm.jit("cuda"), norm.operands(shape, "cuda")
    x, dy = operands[0], norm.output_gradient(operands[0])
    fn(*operands)
    train(fn, operands, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fn(*operands), *train(fn, operands, dy)
    for seed in (10, 11):
        x.copy_(randn(*shape, seed=seed))
        graph.replay()
        expected = fn(*operands), *assert_trains(fn, norm.reference, operands, dy)
        _assert_same_results(captured, expected)


# Lets the next kernel start at once, and only then takes its time to write.
LATE_COPY = """
extern "C" __global__ void late_copy(const float* from, float* to, int count) {
  release_next_kernel();
  sleep_cycles(400000);
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


@for_norms()
@for_small_and_split
def test_a_call_waits_for_a_kernel_that_lets_it_start_early(norm, shape):
    major, minor = torch.cuda.get_device_capability()
    if major < 9:
        pytest.skip("kernels overlap from Hopper on")
    chip = f"sm_{major}{minor}"
    fn, operands = norm.jit("cuda"), norm.operands(shape, "cuda")
    expected, backend = fn(*operands), Cuda(chip, torch.cuda.current_device())
    binary = backend.build(Code("late_copy", with_helpers([LATE_COPY]), "PPi"))
    for i, source in enumerate(operands):
        late = torch.full_like(source, torch.nan)
        copy = backend.bind([Launch(binary, (Pointer(0), Pointer(1), late.nbytes // 4), 1, 256)])
        given = (*operands[:i], late, *operands[i + 1 :])
        stall()
        copy([source.data_ptr(), late.data_ptr()], [], torch.cuda.current_stream().cuda_stream)
        assert_same_bits(fn(*given), expected)


def test_a_captured_call_follows_a_copy_a_gang_or_another_stream():
    fn = nc.jit(lambda x: nc.layer_norm(x))
    gang = nc.jit(lambda x: nc.layer_norm(2 * x), schedule=nc.Schedule().gang(2))
    source = randn(16, 8192, device="cuda")
    x, side = torch.empty_like(source), torch.cuda.Stream()

    def steps():
        results = [fn(x.copy_(source)), fn(gang(source))]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.neg_()
        results.append(fn(source))
        torch.cuda.current_stream().wait_stream(side)
        return [*results, fn(x)]

    steps()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = steps()
    source.copy_(randn(16, 8192, seed=1))
    graph.replay()
    _assert_same_results(captured, steps())


def test_each_replay_updates_running_statistics():
    fn = nc.jit(lambda x, mean, var: nc.batch_norm(x, running_mean=mean, running_var=var))
    x = randn(*SHAPE, device="cuda")
    mean, var = torch.zeros(SHAPE[1], device="cuda"), torch.ones(SHAPE[1], device="cuda")
    fn(x, mean, var)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn(x, mean, var)
    for _ in range(2):
        expected_mean, expected_var = support.running_statistics(x, mean, var)
        graph.replay()
        assert_matches(mean, expected_mean)
        assert_matches(var, expected_var)


@for_norms()
@for_small_and_split
def test_a_step_runs_in_order_on_a_side_stream(norm, shape):
    fn, (x, weight, bias) = norm.jit("cuda"), norm.operands(shape, "cuda")
    dy = norm.output_gradient(x)
    expected = assert_trains(fn, norm.reference, (x, weight, bias), dy)
    late_x, late_dy = torch.full_like(x, torch.nan), torch.full_like(dy, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Allocating can wait for the device, which would hide a launch on the wrong stream.
        train(fn, (late_x, weight, bias), late_dy)
        stall()
        actual = train(fn, (late_x.copy_(x), weight, bias), late_dy.copy_(dy))
    torch.cuda.synchronize()
    _assert_same_results(actual, expected)


@for_norms()
def test_one_split_plan_runs_on_two_streams_at_once(norm):
    fn, (x, weight, bias) = norm.jit("cuda"), norm.operands(SPLIT_SHAPE, "cuda")
    dy = norm.output_gradient(x)
    inputs = [(x, weight, bias), (3 * x + 1, weight, bias)]
    expected = [assert_trains(fn, norm.reference, operands, dy) for operands in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(2):  # the first round fills the allocator, so the second never waits for it
        results = []
        # Both streams wait for one stall, so that their queues are full when they start.
        stall()
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for i in (0, 1) * 8:
            with torch.cuda.stream(streams[i]):
                results.append((train(fn, inputs[i], dy), expected[i]))
        torch.cuda.synchronize()
        for pair in results:
            _assert_same_results(*pair)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_current_runs_there():
    norm = NORMS["group-last"]
    fn = norm.jit("cuda")
    for index in (0, 1, 0):
        operands = x, _, _ = norm.operands(SPLIT_SHAPE, f"cuda:{index}")
        results = assert_trains(fn, norm.reference, operands, norm.output_gradient(x))
        assert all(result.device == x.device for result in results)
        assert torch.cuda.current_device() == 0


def train_once():
    norm = NORMS["layer"]
    operands = x, _, _ = norm.operands(SHAPE, "cuda")
    assert_trains(norm.jit("cuda"), norm.reference, operands, norm.output_gradient(x))


def test_backward_can_be_the_first_gpu_work_on_the_autograd_thread():
    train_once()  # fills the disk cache, so that the new process has nothing to compile
    code = "from tests.cases.test_streams import train_once; train_once()"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
