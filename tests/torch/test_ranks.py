"""Norms whose rows are spread over gloo processes, against the whole tensor's. They share a GPU."""

import copy
import datetime
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import normc as nc
import normc.torch as nt
from normc.api import tracing
from normc.ir.ranks import Ranks
from normc.torch.dynamo import inductor
from tests import support
from tests.support import randn
from tests.torch.twins import randomized

UNEVEN = {1: [9], 2: [0, 9], 4: [5, 0, 1, 3]}
# Each takes x of shape (2, 4, length), and parameters of length 4.
NORMS = {
    "group": lambda x, w, b, **k: nt.group_norm(x, 2, w, b, activation="silu", **k),
    "instance": lambda x, w, b, **k: nt.instance_norm(x, None, None, w, b, **k),
    "batch": lambda x, w, b, **k: nt.batch_norm(x, None, None, w, b, True, **k),
    "layer": lambda x, w, b, **k: nt.layer_norm(x * w[:, None] + b[:, None], x.shape[1:], **k),
    "rms": lambda x, w, b, **k: nt.rms_norm(x * w[:, None] + b[:, None], x.shape[2:], eps=0.1, **k),
    "l2": lambda x, w, b, **k: nt.normalize(x * w[:, None] + b[:, None], dim=2, **k),
}


class Sent(TorchDispatchMode):
    """Lists the bytes that this rank gives each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and "wait" not in op.name():
            self.sizes.append(args[0].nbytes)
        return op(*args, **(kwargs or {}))


def operands(device, dtype=torch.float64):
    x, weight, bias = (randn(*s, seed=i) for i, s in enumerate([(2, 4, 9), (4,), (4,)]))
    return [t.to(device, dtype).requires_grad_() for t in (x, weight, bias)]


def own(x, sizes):
    return x.split(sizes, 2)[distributed.get_rank()]


def total(x):
    distributed.all_reduce(x := x.clone())
    return x


def check(norm, twin, device, *, mask=None, second=False):
    """`twin` on this rank's part gives its part of `norm` on the whole."""

    def derivatives(function, x, weight, bias, **keywords):
        y = function(x, weight, bias, **keywords)
        dx, *rest = torch.autograd.grad(y.sin().sum(), (x, weight, bias), create_graph=second)
        return [y, dx, *(torch.autograd.grad(dx.square().sum(), x) if second else ())], rest

    sizes, (x, *parameters) = UNEVEN[distributed.get_world_size()], operands(device)
    whole, gradients = derivatives(norm, x, *parameters, mask=mask)
    part, mask = own(x.detach(), sizes).requires_grad_(), mask if mask is None else own(mask, sizes)
    group = distributed.group.WORLD
    found, partial = derivatives(twin, part, *parameters, mask=mask, process_group=group)
    assert_close(found, [own(y, sizes) for y in whole])
    assert_close([total(g.detach()) for g in partial], gradients)


@nc.jit
def chained(x, weight, bias, mask, process_group=None):
    """On a rank with one element of each row, the second count need not wait for the first norm."""
    over = {"mask": mask, "process_group": process_group}
    return nc.instance_norm(nc.instance_norm(x, weight, bias, **over).tanh(), **over)


def plain_tensors(device):
    for name, norm in NORMS.items():
        check(norm, norm, device, second=name in ("group", "rms"))
    mask = randn(2, 1, 9, device=device) > -0.5
    check(NORMS["group"], NORMS["group"], device, mask=mask, second=True)
    check(chained, chained, device, mask=mask)
    no_rows = torch.empty(0, 4, 3, device=device, requires_grad=True)
    y = nt.group_norm(no_rows, 2, process_group=distributed.group.WORLD)
    assert y.shape == torch.autograd.grad(y.sum(), no_rows)[0].shape == no_rows.shape


def large_mean(device):
    count = distributed.get_world_size()
    x, sizes = randn(1, 4, 500 * count, device=device) + 1e5, [1, *[500] * (count - 2), 999][:count]
    sizes = sizes if count > 1 else [500]
    y = nt.group_norm(own(x, sizes), 2, process_group=distributed.group.WORLD)
    # The mean itself is a float32, whose last bit here is 2**-7.
    assert_close(y.double(), own(support.group_norm(x, 2), sizes), rtol=0, atol=2**-6)


def running_statistics(device):
    """Every rank gets the same bits."""
    x, sizes = operands(device, torch.float32)[0].detach(), UNEVEN[distributed.get_world_size()]
    for ours, theirs in ((nt.batch_norm, F.batch_norm), (nt.instance_norm, F.instance_norm)):
        state, expected = (randn(2, 4, dtype=x.dtype, device=device).abs() for _ in range(2))
        theirs(x, *expected, None, None, True)
        ours(own(x, sizes), *state, None, None, True, process_group=distributed.group.WORLD)
        assert_close(state, expected)
        distributed.broadcast(first := state.clone(), 0)
        assert torch.equal(state, first)


def add_norm(x, residual, weight, **keywords):
    h = x + residual
    return nc.silu(nc.group_norm(h, 2, weight, **keywords)), h


def bytes_sent(device):
    """Three numbers for each of 2 x 2 groups go forward, and two backward."""
    function, (x, weight, _) = nc.jit(add_norm), operands(device, torch.float32)
    sizes = UNEVEN[distributed.get_world_size()]
    part = own(x.detach(), sizes).requires_grad_()
    with Sent() as forward:
        y, h = function(part, part.detach(), weight, process_group=distributed.group.WORLD)
    with Sent() as backward:
        (y * h).sum().backward()
    assert (forward.sizes, backward.sizes) == ([3 * 4 * 4], [2 * 4 * 4])
    assert_close((y, h), tuple(own(t, sizes) for t in function(x, x, weight)))


def two_groups(device):
    """A jit function is traced once for each group that it is given."""
    function = nc.jit(lambda x, group: nc.normalize(x, 2, process_group=group))
    count, x = distributed.get_world_size(), operands(device)[0].detach()
    alone = [distributed.new_group([rank]) for rank in range(count)][distributed.get_rank()]
    part = own(x, sizes := [9 - 2 * (count - 1), *[2] * (count - 1)])
    with mock.patch.object(tracing, "trace", wraps=tracing.trace) as traced:
        for _ in range(2):
            assert_close(function(part, alone), support.normalize(part, 2))
            assert_close(
                function(part, distributed.group.WORLD), own(support.normalize(x, 2), sizes)
            )
    assert traced.call_count == 2


def compiled(device):
    for backend in ("aot_eager", "normc"):
        torch._dynamo.reset()
        nt.report(clear=True)

        def block(x, weight, bias, **keywords):
            return nt.group_norm(x * 2, 2, weight, bias, **keywords).tanh()

        check(block, torch.compile(block, backend=backend, fullgraph=True), device)


def spread(x, mesh, placements):
    """With no collective, which gloo may lack for a GPU."""
    part = x.detach()
    for dim, placement in enumerate(placements):
        if placement.is_shard():
            size, count = part.shape[placement.dim], mesh.size(dim)
            length = -(-size // count)
            start = min(mesh.get_local_rank(dim) * length, size)
            part = part.narrow(placement.dim, start, min(length, size - start))
    return DTensor.from_local(part, mesh, placements, shape=x.shape, stride=x.stride())


def check_dtensor(function, whole, mesh, placements, *, collectives=1, plain=None):
    x, dy = whole, randn(*whole.shape, dtype=whole.dtype, device=whole.device, seed=5)
    expected = (plain or function)(x)
    given = spread(x, mesh, placements).requires_grad_()
    function(given)  # a tracer would see the counter
    y = function(given)
    (dx,) = torch.autograd.grad(y, given, spread(dy, mesh, placements))
    assert y.placements == dx.placements == tuple(placements)
    exact = (expected, *torch.autograd.grad(expected, x, dy))
    for ours, theirs in zip((y, dx), exact, strict=True):
        assert_close(ours.to_local(), spread(theirs, mesh, placements).to_local())
    if collectives:
        with Sent() as sent:
            torch.autograd.grad(function(given), given, y.detach())
        assert len(sent.sizes) == 2 * collectives and max(sent.sizes) <= 3 * 8 * x.itemsize


def replicated(module, mesh):
    module = copy.deepcopy(module)
    for name, value in [*module.named_parameters(), *module.named_buffers()]:
        shared = spread(value, mesh, [Replicate()] * mesh.ndim)
        setattr(module, name, nn.Parameter(shared) if isinstance(value, nn.Parameter) else shared)
    return module


def activated(norm):
    return lambda x: F.silu(norm(x))


def dtensors(device):
    count = distributed.get_world_size()
    line = DeviceMesh.from_group(distributed.group.WORLD, device.type)
    x = randn(2, 4, 5, 8, dtype=torch.float64, device=device).requires_grad_()

    def by_hand(x):
        return (x - nc.mean(x, (2, 3), True)) / nc.sum(
            x * x + nc.var(x, (2, 3), True), (2, 3), True
        )

    check_dtensor(nc.jit(by_hand), x, line, [Shard(2)], collectives=0)
    masked = nc.jit(lambda x: nc.instance_norm(x, mask=x > -1))
    check_dtensor(masked, x, line, [Shard(2)])
    for norm, axis in (
        (nt.GroupNorm(2, 4, activation="silu"), 2),  # 5 rows leave the last of 4 ranks none
        (nt.BatchNorm2d(4), 3),
        (nt.RMSNorm((5, 8)), 3),
    ):
        norm = randomized(norm.to(device, torch.float64))
        check_dtensor(replicated(norm, line), x, line, [Shard(axis)], plain=norm)

    for norm in (nn.LayerNorm(8), nt.GroupNorm(2, 4)):
        torch._dynamo.reset()
        nt.report(clear=True)
        norm = randomized(norm.to(device, torch.float64))
        twin = torch.compile(activated(replicated(norm, line)), backend="normc", fullgraph=True)
        check_dtensor(twin, x, line, [Shard(3)], collectives=0, plain=activated(norm))
        assert [norm.reason for norm in nt.report(clear=True)] == [None]

    if count == 4:
        square = DeviceMesh(device.type, [[0, 1], [2, 3]])
        norm = nc.jit(lambda x: nc.group_norm(x, 2))
        check_dtensor(norm, x, square, [Shard(2), Shard(3)], collectives=2)
        check_dtensor(norm, x, square, [Shard(2), Shard(0)])
    with pytest.raises(ValueError, match="process_group: got one with a DTensor"):
        nt.group_norm(spread(x, line, [Shard(2)]), 2, process_group=distributed.group.WORLD)


def join(backend, rank, count, folder, **keywords):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group(
        backend, f"file://{folder}/store", timeout, count, rank, **keywords
    )


def process(rank, count, folder, device):
    if device.type == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    join("gloo", rank, count, folder)
    inductor.compile_rest = lambda *args: torch._dynamo.lookup_backend("aot_eager")(*args[:2])
    plain = (plain_tensors, large_mean, running_statistics, bytes_sent, two_groups, compiled)
    for part in (*plain, dtensors):
        part(device)
    distributed.destroy_process_group()


@pytest.mark.parametrize("count", [2, 4])
def test_each_rank_gets_its_part_of_the_whole_tensors_norm(count, tmp_path, device):
    torch.multiprocessing.spawn(process, (count, tmp_path, device), nprocs=count)


def captured(device):
    function = nc.jit(add_norm)

    def train(x, weight, **keywords):
        x, weight = (t.detach().requires_grad_() for t in (x, weight))
        y, _ = function(x, x.detach(), weight, **keywords)
        return y.detach(), *torch.autograd.grad(y, (x, weight), x.detach())

    x, weight = randn(2, 4, 50_000, device=device), randn(4, device=device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(x, weight, process_group=distributed.group.WORLD)
    with torch.cuda.graph(graph, stream=stream):
        results = train(x, weight, process_group=distributed.group.WORLD)
    x.mul_(3).add_(1)
    graph.replay()
    for ours, theirs in zip(results, train(x, weight), strict=True):
        support.assert_accurate(ours, theirs)


def alone_on_nccl(rank, folder):
    device = torch.device("cuda", 0)
    join("nccl", rank, 1, folder, device_id=device)
    group = NORMS["group"]
    check(group, group, device, second=True)
    bytes_sent(device)
    captured(device)
    check(group, torch.compile(group, backend="normc", fullgraph=True), device)
    distributed.destroy_process_group()


@pytest.mark.gpu
def test_nccl_carries_the_statistics_under_inductor_and_in_a_cuda_graph(tmp_path):
    torch.multiprocessing.spawn(alone_on_nccl, (tmp_path,), nprocs=1)


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match=r"process_group: got int, expected a torch\.distributed"):
        nt.group_norm(randn(2, 4, 3), 2, process_group=-100)  # what a rank outside a group gets


def test_what_cannot_hold_a_collective_refuses_a_process_group():
    function, x = nc.jit(lambda x: nc.rms_norm(x, process_group=Ranks("0", 2))), randn(2, 4)
    with pytest.raises(TypeError, match="another library's arrays"):
        function(x.numpy())
    with pytest.raises(ValueError, match="out: got it with a process_group"):
        function(x, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="compiled, explained or exported whole"):
        function.compiled(x)
