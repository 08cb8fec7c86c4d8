"""Arrays of every library: on the host, on a fake GPU that the interpreter runs, and on a GPU."""

import pickle
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import normc as nc
from normc.compiler import targets
from normc.errors import BackendError, BadType, BadValue
from normc.runtime import dlpack, interop
from normc.runtime.arrays import LEGACY_STREAM
from normc.runtime.device_array import DeviceArray
from tests import support
from tests.runtime.fake_driver import CONTEXTS, GLOBAL

X = support.randn(6, 8).numpy()
EXACT = support.layer_norm(torch.from_numpy(X))


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class EditedDLPack(OnlyDLPack):
    """Sets fields of the DLTensor, as another producer might have."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__(stream=stream)
        for name, value in self.fields.items():
            setattr(tensor_in(capsule), name, value)
        return capsule

    def __dlpack_device__(self):
        kind, ordinal = self.array.__dlpack_device__()
        return self.fields.get("device_type", kind), self.fields.get("device_id", ordinal)


def tensor_in(capsule):
    return dlpack._Tensor.from_address(dlpack._contents(capsule, b"dltensor"))


def versioned_in(capsule):
    return dlpack._Versioned.from_address(dlpack._contents(capsule, b"dltensor_versioned"))


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}


def norm(target):
    g = nc.Graph()
    g.output(nc.layer_norm(g.input("x", ("n", 8), "float32")))
    return nc.compile(g, target=target)


def track(x, mean, var):
    return nc.batch_norm(x, running_mean=mean, running_var=var, momentum=1.0)


@pytest.fixture
def gpu(fake, monkeypatch):
    """A GPU whose memory is the host's, so that the interpreter can stand in for its kernels."""
    monkeypatch.setitem(targets.TARGETS, "cuda", targets.Target(on_gpu=True))
    return fake


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


AWKWARD = {
    "transposed": lambda x: np.asfortranarray(x),
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "sparse slice": lambda x: np.repeat(x, 5, axis=1)[:, ::5],
    "field of a record": lambda x: np.rec.fromarrays([x, x > 0])["f0"],
}


@pytest.mark.parametrize("arrange", AWKWARD.values(), ids=AWKWARD)
def test_awkward_numpy_arrays_are_read_and_written(target, arrange):
    fn, out = norm(target), arrange(np.zeros_like(X))
    support.assert_matches(fn(arrange(X)), EXACT)
    assert fn(X, out=out) is out
    support.assert_matches(np.array(out, "float32"), EXACT)


@pytest.mark.parametrize("arrange", AWKWARD.values(), ids=AWKWARD)
def test_numpy_arrays_go_to_the_gpu_and_back(gpu, arrange):
    fn, x = norm("cuda"), arrange(X.copy())
    y = fn(x)
    assert type(y) is np.ndarray and y.flags.f_contiguous == x.flags.f_contiguous
    support.assert_matches(y, EXACT)
    assert fn(x, out=x) is x
    support.assert_matches(np.array(x, "float32"), EXACT)
    assert not gpu.memory


def test_interleaved_numpy_statistics_come_back_from_the_gpu(gpu):
    statistics = np.ones((8, 2), "float32")
    y = nc.jit(track)(nc.to_device(X), statistics[:, 0], statistics[:, 1])
    assert isinstance(y, DeviceArray)
    np.testing.assert_allclose(statistics.T, [X.mean(0), X.var(0, ddof=1)], atol=1e-6)


def test_read_only_arrays_are_read_but_not_written():
    x = X.copy()
    x.flags.writeable = False
    support.assert_matches(norm("numpy")(x), EXACT)
    for out in (x, OnlyDLPack(x)):
        with pytest.raises(BadValue, match=r"out: .*read-only"):
            norm("numpy")(X, out=out)


def test_masked_arrays_are_refused():
    with pytest.raises(BadType, match="x: got a masked array"):
        norm("numpy")(np.ma.array(X))


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_on_the_host(wrap):
    out = np.zeros_like(X)[::-1]
    norm("numpy")(wrap(X[::-1]), out=wrap(out))
    support.assert_matches(out[::-1], EXACT)
    y = nc.jit(lambda x: x + x)(wrap(torch.ones(3, dtype=torch.bfloat16)))
    assert y.dtype == ml_dtypes.bfloat16 and y.tolist() == [2, 2, 2]


def test_dlpack_with_an_offset_and_no_strides():
    memory = np.concatenate([np.zeros_like(X[:1]), X])
    x = EditedDLPack(memory[:-1], byte_offset=X[0].nbytes, strides=None)
    support.assert_matches(norm("numpy")(x), EXACT)
    assert dlpack.borrow(EditedDLPack(np.ones(()), shape=None, strides=None), "x").shape == ()


@pytest.mark.parametrize("fields", [{"lanes": 2}, {"bits": 1}, {"bits": 32}, {"code": 3}])
def test_dlpack_types_that_only_resemble_ours_are_refused(fields):
    with pytest.raises(BadType, match="got dtype"):
        nc.jit(lambda x: x.astype("float32"))(EditedDLPack(np.ones(64, bool)[:8], **fields))


def test_lazily_negated_tensors(target, device):
    fn, x = norm(target), torch.from_numpy(X).to(device)
    fn(x)
    support.assert_matches(fn(torch._neg_view(x)), -EXACT)
    fn(x, out=torch._neg_view(out := torch.zeros_like(x)))
    support.assert_matches(out, -EXACT)


def freed():
    x = torch.ones(6, 8)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(6, 8).to_sparse(), "sparse"),
        (freed, "no memory"),
    ],
)
def test_tensors_without_plain_memory_are_refused_after_a_warm_call(make, message):
    fn = norm("numpy")
    fn(torch.ones(6, 8))
    with pytest.raises(nc.NormcError, match=f"x: .*{message}"):
        fn(make())


def test_a_warm_call_does_not_hide_a_transform_or_a_tensor_with_no_memory():
    fn, x = norm("numpy"), torch.arange(48.0).view(6, 8)
    y = fn(x)
    torch.testing.assert_close(torch.vmap(fn)(x.expand(2, 6, 8)), y.expand(2, 6, 8))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x))).tangent is not None
    assert fn(x.to("meta")).is_meta
    with torch._subclasses.FakeTensorMode() as mode:
        assert fn(mode.from_tensor(x)).fake_mode is mode


@pytest.mark.parametrize("dtype", ["float64", "bool", "int8", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_device_arrays_round_trip(gpu, dtype, shape):
    host = np.arange(np.prod(shape)).reshape(shape).T.astype(dtype)
    array = nc.to_device(host)
    assert (array.shape, array.dtype) == (host.shape, host.dtype)
    assert array.numpy().tolist() == host.tolist()
    assert dlpack.borrow(array, "x")[2:5] == (dtype, host.itemsize, 0)
    assert hasattr(array, "__cuda_array_interface__") == (dtype in ("float64", "bool", "int8"))


def test_a_consumer_of_dlpack_sees_the_values_and_keeps_them_alive(gpu):
    capsule = nc.to_device(torch.arange(6.0).bfloat16().view(2, 3).T).__dlpack__(stream=77)
    assert gpu.waits() == [(77, LEGACY_STREAM)]
    tensor_in(capsule).device_type = 1  # the CPU
    tensor = torch.from_dlpack(capsule)
    del capsule
    assert len(gpu.memory) == 1
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [[0, 3], [1, 4], [2, 5]])
    del tensor
    assert not gpu.memory


def test_a_consumer_of_dlpack_gets_the_version_that_it_knows(gpu):
    array = nc.to_device(X)
    assert dlpack._name(array.__dlpack__(max_version=(0, 8))) == b"dltensor"
    managed = versioned_in(capsule := array.__dlpack__(max_version=(1, 0)))
    assert (managed.major, managed.flags, managed.tensor.device_type) == (1, 0, dlpack.CUDA)
    del array
    assert managed.tensor.data in gpu.memory
    del capsule
    assert not gpu.memory


def test_an_empty_array_is_lent_with_no_pointer(gpu):
    array = nc.to_device(X[:0])
    capsule = array.__dlpack__()
    assert tensor_in(capsule).data is None
    assert array.__cuda_array_interface__["data"] == (0, False)


@pytest.mark.parametrize("host", [X, X.T, X[:0]], ids=["dense", "transposed", "empty"])
def test_a_consumer_of_dlpack_can_ask_for_the_cpu(gpu, host):
    array = nc.to_device(host)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), host)
    capsule = array.__dlpack__(max_version=(1, 0), dl_device=(1, 0))
    assert versioned_in(capsule).flags == 2  # copied
    for refused in ({"dl_device": (1, 0), "copy": False}, {"dl_device": (dlpack.CUDA, 1)}):
        with pytest.raises(BufferError):
            array.__dlpack__(**refused)


def test_a_consumer_of_dlpack_can_ask_for_a_copy(gpu):
    array = nc.to_device(X.T)
    managed = versioned_in(capsule := array.__dlpack__(max_version=(1, 0), copy=True))
    assert (managed.flags, managed.tensor.device_type, len(gpu.memory)) == (2, dlpack.CUDA, 2)
    del array
    managed.tensor.device_type = 1  # the CPU
    np.testing.assert_array_equal(torch.from_dlpack(capsule), X.T)


def test_managed_memory_is_used_on_its_own_device(gpu):
    gpu.thread.contexts.append(CONTEXTS[1])
    x = EditedDLPack(nc.to_device(X), device_type=13, device_id=0)
    gpu.thread.contexts[-1] = CONTEXTS[0]
    assert norm("cuda")(x).__dlpack_device__() == (dlpack.CUDA, 1)


def test_a_device_array_is_never_copied_unasked(gpu):
    for copy in (np.asarray, pickle.dumps):
        with pytest.raises(BadType, match=r"numpy\(\)"):
            copy(nc.to_device(X))


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OnlyInterface])
def test_results_are_on_the_device_of_the_arguments(gpu, wrap):
    gpu.thread.contexts.append(CONTEXTS[1])
    x = nc.to_device(X)
    gpu.thread.contexts[-1] = CONTEXTS[0]
    y = norm("cuda")(wrap(x))
    assert y.__dlpack_device__() == (dlpack.CUDA, 1)
    support.assert_matches(y.numpy(), EXACT)
    with pytest.raises(BadValue, match=r"out: .*cuda:0, expected cuda:1, where x is"):
        norm("cuda")(wrap(x), out=nc.to_device(X))


def test_arrays_on_the_wrong_side_are_refused(gpu):
    with pytest.raises(BadValue, match=r"x: .*cpu, expected one on a GPU"):
        norm("cuda")(torch.ones(6, 8))
    with pytest.raises(BadValue, match=r"x: .*cuda:0, expected one on the CPU"):
        norm("numpy")(nc.to_device(X))


def test_other_streams_are_ordered_before_and_after(gpu):
    norm("cuda")(OnlyInterface(nc.to_device(X), stream=77))
    assert gpu.waits() == [(77, LEGACY_STREAM), (LEGACY_STREAM, 77)]


def test_borrowed_memory_is_held_until_the_work_is_done(gpu):
    x = nc.to_device(X)
    alive = weakref.ref(x)
    gpu.work_done.clear()
    norm("cuda")(OnlyInterface(x))
    del x
    assert alive()
    gpu.work_done.set()
    gpu.settle()
    assert not alive()


@pytest.mark.parametrize("wrap", [OnlyDLPack, lambda x: OnlyInterface(x, stream=None)])
def test_memory_whose_owner_cannot_wait_is_given_back_before_the_call_returns(gpu, wrap):
    x, waiting = nc.to_device(X), []
    alive = weakref.ref(x)
    gpu.work_done = mock.Mock(wait=lambda: waiting.append(threading.current_thread()))
    norm("cuda")(wrap(x))
    del x
    assert waiting == [threading.current_thread()] and not alive()


@pytest.mark.parametrize("lend", [OnlyInterface, lambda x: x.__dlpack__(stream=77), None])
def test_only_memory_that_was_lent_is_freed_after_all_streams(gpu, lend):
    array = nc.to_device(X)
    loan = lend and lend(array)
    del array, loan
    frees = [name for name, *_ in gpu.log if name.startswith("cuMemFree")]
    assert frees == ["cuMemFree"] * bool(lend) + ["cuMemFreeAsync"] and not gpu.memory


def test_a_call_that_fails_midway_is_still_waited_for(gpu):
    view = interop.ARRAY_INTERFACE.view(OnlyInterface(nc.to_device(X), stream=77), "x")
    with pytest.raises(nc.NormcError), interop.ordered([view], 0, 88):
        raise nc.NormcError("the second launch failed")
    gpu.settle()
    assert gpu.waits() == [(88, 77), (77, 88)] and gpu.calls("cuEventSynchronize")


@pytest.mark.parametrize("stream", [77, 88])
def test_a_lasting_error_is_reported_where_it_was_first_met(gpu, stream):
    view = interop.ARRAY_INTERFACE.view(OnlyInterface(nc.to_device(X), stream=77), "x")
    with pytest.raises(BackendError, match=r"^the launch of k"), interop.ordered([view], 0, stream):
        gpu.sticky = "ILLEGAL_ADDRESS"
        raise BackendError("the launch of k failed")


def test_a_failure_to_order_a_finished_call_is_reported(gpu):
    view = interop.ARRAY_INTERFACE.view(OnlyInterface(nc.to_device(X), stream=77), "x")
    with pytest.raises(BackendError, match="ILLEGAL_ADDRESS"), interop.ordered([view], 0, 88):
        gpu.sticky = "ILLEGAL_ADDRESS"


def test_a_captured_call_waits_for_no_event(gpu):
    x, out = (OnlyInterface(nc.to_device(X), stream=77) for _ in range(2))
    gpu.capturing.add(77)
    norm("cuda")(x, out=out)
    gpu.settle()
    assert not gpu.calls("cuEventSynchronize")


def test_borrowed_memory_is_given_back_in_its_context_and_spoils_no_capture(gpu):
    x, seen = OnlyInterface(nc.to_device(X)), []
    weakref.finalize(x, lambda: seen.append((gpu.thread.contexts[-1], gpu.thread.mode == GLOBAL)))
    gpu.work_done.clear()
    norm("cuda")(x)
    del x
    gpu.work_done.set()
    gpu.settle()
    assert seen == [(CONTEXTS[0], False)]


def test_memory_can_be_borrowed_while_python_exits():
    script = """
import atexit, cuda.bindings
from normc.runtime import arrays, interop
from tests.runtime.fake_driver import FakeDriver
cuda.bindings.driver = fake = FakeDriver()

@atexit.register
def call():
    with interop.ordered([arrays.View((), (), "int8", 1, 0, 16, loan=object())], 0, 1):
        pass
    print(len(fake.calls("cuEventSynchronize")))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "1\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"mask": 1}, "masked"), ({"stream": 0}, "stream 0"), ({"strides": (-32, 4)}, "negative")],
)
def test_interfaces_that_cannot_be_used(gpu, change, message):
    with pytest.raises(nc.NormcError, match=f"x: .*{message}"):
        norm("cuda")(OnlyInterface(nc.to_device(X), **change))


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack, OnlyInterface])
def test_protocols_on_a_gpu(wrap):
    x = torch.from_numpy(X).cuda()
    y = norm("cuda")(wrap(x))
    support.assert_matches(y.numpy(), EXACT)
    support.assert_matches(torch.from_dlpack(y), EXACT)
    support.assert_matches(torch.as_tensor(OnlyInterface(y), device="cuda"), EXACT)
    norm("cuda")(nc.to_device(X), out=wrap(x))
    support.assert_matches(x, EXACT)


@pytest.mark.gpu
def test_dlpack_copies_and_empty_arrays_on_a_gpu():
    array = nc.to_device(X)
    np.testing.assert_array_equal(np.from_dlpack(array, device="cpu"), X)
    copy = torch.from_dlpack(array.__dlpack__(max_version=(1, 0), copy=True))
    np.testing.assert_array_equal(copy.cpu(), X)
    assert copy.data_ptr() != torch.from_dlpack(array).data_ptr()
    assert torch.from_dlpack(nc.to_device(X[:0])).shape == (0, 8)


@pytest.mark.gpu
def test_interfaces_on_the_captured_stream():
    fn, graph = norm("cuda"), torch.cuda.CUDAGraph()
    x, out = torch.zeros(2, 6, 8, device="cuda")
    fn(OnlyInterface(x), out=OnlyInterface(out))
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        fn(OnlyInterface(x, stream=stream), out=OnlyInterface(out, stream=stream))
        interop._keeper().submit(lambda: None).result()  # its waits would spoil the capture
    x.copy_(torch.from_numpy(X))
    graph.replay()
    support.assert_matches(out, EXACT)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asfortranarray(cupy.asarray(X))
        y = norm("cuda")(x)
        assert isinstance(y, cupy.ndarray) and y.flags.f_contiguous
        support.assert_matches(y.get(), EXACT)
        support.assert_matches(norm("cuda")(x[::-1]).get()[::-1], EXACT)
        mean, var = cupy.zeros((2, 8), "float32")
        nc.jit(track)(x, mean, var)
        np.testing.assert_allclose(mean.get(), X.mean(0), atol=1e-6)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_jax(platform):
    jax = pytest.importorskip("jax")
    if platform == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    x = jax.device_put(X, jax.devices(platform)[0])
    y = nc.jit(lambda x: nc.layer_norm(x).permute(1, 0).astype("bfloat16"))(x + 1)
    assert isinstance(y, jax.Array) and y.device == x.device
    support.assert_matches(np.asarray(y).T, EXACT)
    with pytest.raises(BadValue, match=r"running statistics: .*immutable"):
        nc.jit(track)(x, x[0], x[1])
    with pytest.raises(BadValue, match=r"running statistics: .*immutable"):
        jax.jit(nc.jit(track))(x, x[0], x[1])
