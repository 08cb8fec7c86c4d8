"""GPU arrays that are not torch's: the same kind comes back, in order with the caller's work."""

import numpy as np
import pytest
import torch

import normc as nc
from tests import support
from tests.cases.norms import NORMS, SHAPE, SPLIT_SHAPE, stall
from tests.support import assert_matches

pytestmark = pytest.mark.gpu

# One kernel, and several with workspace from the framework's allocator.
for_small_and_split = pytest.mark.parametrize(
    ("norm", "shape"),
    [(NORMS["layer"], SHAPE), (NORMS["batch"], SPLIT_SHAPE)],
    ids=["small", "split"],
)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax


def _tracked(x, mean, var):
    return nc.batch_norm(x, running_mean=mean, running_var=var)


@for_small_and_split
def test_cupy_arrays_run_in_order_on_cupys_current_stream(norm, shape, cupy):
    fn, operands = norm.jit(None), norm.operands(shape, "cpu")
    x, weight, bias = (cupy.asarray(operand.numpy()) for operand in operands)
    late_x = cupy.full_like(x, np.nan)
    cupy.copyto(cupy.empty_like(x), x)  # CuPy compiles at first use, which would outlast the stall
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        fn(late_x, weight, bias)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        cupy.copyto(late_x, x)
        y = fn(late_x, weight, bias)
        assert isinstance(y, cupy.ndarray)
        assert_matches(y.get(), norm.reference(*operands))


def test_a_call_can_be_captured_on_a_cupy_stream(cupy):
    norm = NORMS["layer"]
    fn, (x, *parameters) = norm.jit(None), norm.operands(SHAPE, "cpu")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.asarray(operand.numpy()) for operand in (x, *parameters)]
        y = fn(*arrays)
        stream.begin_capture()
        fn(*arrays, out=y)
        graph = stream.end_capture()
        arrays[0].set((-x).numpy(), stream)
        graph.launch(stream)
        assert_matches(y.get(), norm.reference(-x, *parameters))


def test_a_cupy_view_keeps_its_layout(cupy):
    norm = NORMS["group-last"]
    operands = x, weight, bias = norm.operands(SHAPE, "cpu")
    view = cupy.asarray(x.permute(0, 2, 3, 1).numpy()).transpose(0, 3, 1, 2)
    y = norm.jit(None)(view, cupy.asarray(weight.numpy()), cupy.asarray(bias.numpy()))
    assert y.strides == view.strides
    assert_matches(y.get(), norm.reference(*operands))


def test_a_cupy_view_with_negative_strides(cupy):
    x = support.randn(9, 40)
    y = nc.jit(lambda x: nc.layer_norm(x))(cupy.asarray(x.numpy())[::-1, ::-1])
    assert_matches(y.get(), support.layer_norm(x.flip(0, 1)))


def test_cupy_running_statistics_are_updated_in_place(cupy):
    x, mean, var = support.randn(*SHAPE), torch.zeros(SHAPE[1]), torch.ones(SHAPE[1])
    arrays = [cupy.asarray(operand.numpy()) for operand in (x, mean, var)]
    nc.jit(_tracked)(*arrays)
    for array, expected in zip(arrays[1:], support.running_statistics(x, mean, var), strict=True):
        assert_matches(array.get(), expected)


@for_small_and_split
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_come_back_in_order_with_jaxs_work(norm, shape, dtype, jax):
    fn, operands = norm.jit(None), norm.operands(shape, "cpu", getattr(torch, dtype))
    x, weight, bias = (jax.numpy.asarray(t.float().numpy().astype(dtype)) for t in operands)
    # The second time nothing compiles, so JAX's work is still queued when ours is.
    for sign in (1, -1):
        y = fn(x * sign, weight, bias)
        assert isinstance(y, jax.Array) and y.dtype == x.dtype
        assert_matches(np.asarray(-y), -norm.reference(sign * operands[0], *operands[1:]))


def test_jax_running_statistics_are_refused(jax):
    x, mean, var = (jax.numpy.asarray(np.ones(s, np.float32)) for s in (SHAPE, SHAPE[1], SHAPE[1]))
    with pytest.raises(nc.NormcError, match="running statistics: got an immutable"):
        nc.jit(_tracked)(x, mean, var)
    assert np.asarray(mean).tolist() == [1] * SHAPE[1]


@for_small_and_split
def test_numpy_arrays_are_copied_there_and_back(norm, shape):
    operands = norm.operands(shape, "cpu")
    y = norm.jit("cuda")(*(operand.numpy() for operand in operands))
    assert isinstance(y, np.ndarray)
    assert_matches(y, norm.reference(*operands))


@for_small_and_split
def test_device_arrays_need_no_framework_and_can_be_handed_to_one(norm, shape):
    operands = norm.operands(shape, "cpu")
    arrays = [nc.to_device(operand.numpy()) for operand in operands]
    y = norm.jit(None)(*arrays)
    assert type(y) is type(arrays[0])
    assert_matches(torch.from_dlpack(y), norm.reference(*operands))
    assert_matches(y.numpy(), norm.reference(*operands))


def test_a_device_array_is_ready_on_the_stream_that_takes_it():
    x = support.randn(9, 40)
    fn, array, side = (
        nc.jit(lambda x: nc.layer_norm(x)),
        nc.to_device(x.numpy()),
        torch.cuda.Stream(),
    )
    earlier = fn(nc.to_device(-x.numpy()))  # held, so that no new memory has the right values
    stall()  # torch's default stream is the one that device arrays use
    y = fn(array)
    with torch.cuda.stream(side):
        assert_matches(torch.from_dlpack(y).cpu(), support.layer_norm(x))
    assert_matches(earlier.numpy(), support.layer_norm(-x))


@for_small_and_split
def test_jax_can_donate_an_argument_and_a_result_at_once(norm, shape, jax):
    fn, operands = norm.jit(None), norm.operands(shape, "cpu")
    source, weight, bias = (jax.numpy.asarray(operand.numpy()) for operand in operands)
    step, expected = jax.jit(lambda x: 0 - x, donate_argnums=0), norm.reference(*operands)
    for turn in range(20):
        x = source + 0
        if turn % 2:
            stall()  # the kernel has yet to read x when the step would overwrite it
        y = fn(x, weight, bias)
        step(x)
        negated = step(y)
        assert x.is_deleted() and y.is_deleted()
        assert_matches(np.asarray(negated), -expected)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e4m3fn", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_jax_results_of_any_dtype_and_shape_have_memory_of_their_own(dtype, shape, jax):
    fn = nc.jit(lambda x: x.astype(dtype))
    ones, zeros = (fn(jax.numpy.full(shape, value, "float32")) for value in (1, 0))
    assert ones.dtype == jax.dtypes.canonicalize_dtype(dtype) and ones.shape == shape
    assert (
        np.asarray(ones).astype("float32").all() and not np.asarray(zeros).astype("float32").any()
    )


def test_a_dropped_device_array_outlives_a_reader_on_another_stream():
    ones, zeros = np.ones(1 << 20, np.float32), np.zeros(1 << 20, np.float32)
    side, copy = torch.cuda.Stream(), torch.empty(1 << 20, device="cuda")
    for _ in range(3):  # the first round loads kernels, which would outlast the stall
        with torch.cuda.stream(side):
            borrowed = torch.from_dlpack(nc.to_device(ones))
            stall()
            copy.copy_(borrowed)
        del borrowed
        assert side.query()
        nc.to_device(zeros)  # takes the memory that was freed
        side.synchronize()
        assert copy.all()


def test_dropping_a_lent_device_array_spoils_no_capture():
    borrowed = torch.from_dlpack(nc.to_device(np.ones(8, np.float32)))
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        del borrowed
        x += 1
    graph.replay()
    assert x.tolist() == [2] * 8
