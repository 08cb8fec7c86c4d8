"""Functions, modules and the backend on DTensors, in four gloo processes."""

import copy
import datetime
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import normc as nc
import normc.torch as nt
from normc.torch.dynamo import inductor
from tests.extensions import block, rounded, unit_gradient
from tests.support import randn
from tests.torch.programs import TWINS
from tests.torch.twins import randomized

R = Replicate()


def loss(results):
    return sum(y.sin().sum() for y in tree_leaves(results))


def check(function, twin, mesh, placements, *, local):
    """`local` says that no rank should need another's elements."""
    whole = [x.requires_grad_() for x in twin.operands("cpu")]
    given = [
        distribute_tensor(x.detach(), mesh, placements if x.ndim == 3 else [R] * mesh.ndim)
        for x in whole
    ]
    with CommDebugMode() as counted:
        results = tree_leaves(function(*(x.requires_grad_() for x in given)))
    assert (counted.get_total_counts() == 0) == local
    expected = tree_leaves(twin.plain(*whole))
    assert_close([y.full_tensor() for y in results], expected)
    gradients = torch.autograd.grad(loss(results), given)
    assert_close([g.full_tensor() for g in gradients], torch.autograd.grad(loss(expected), whole))
    return results, gradients


def functions(line, square):
    for name, twin in TWINS.items():
        function = twin.jitted(target="numpy")
        for axis in (0, 1):  # 6 rows leave the last rank none
            check(function, twin, line, [Shard(axis)], local=True)
        check(function, twin, square, [Shard(0), Shard(1)], local=True)
        check(function, twin, square, [Shard(0), Shard(0)], local=True)
        check(function, twin, square, [R, Shard(2)], local=name == "rope")  # by heads
        check(function, twin, line, [Shard(2)], local=False)
    layer = TWINS["layer"]
    (y,), gradients = check(layer.jitted(target="numpy"), layer, line, [Shard(1)], local=True)
    assert [t.placements for t in (y, *gradients)] == [(Shard(1),)] * 2 + [(Partial(),)] * 2


def extensions(line):
    x, alpha = randn(6, 4, 8).requires_grad_(), (randn(8).abs() + 1).requires_grad_()
    cases = [
        (block, True),
        (lambda x, alpha: x * rounded(alpha, 4), True),
        (lambda x, alpha: x * unit_gradient(alpha), False),  # its rule needs the whole gradient
    ]
    for body, local in cases:
        function = nc.jit(body, target="numpy")
        twin = SimpleNamespace(operands=lambda _: (x, alpha), plain=function)
        check(function, twin, line, [Shard(0)], local=local)


def sizes_that_change(line):
    """The function sees the whole tensor's shape, and dropout draws the whole tensor's mask."""
    function = nc.jit(lambda x, s: nc.dropout(nc.rms_norm(x), 0.5, s) / x.shape[0], target="numpy")
    for rows in (8, 12, 7):
        x, seed = randn(rows, 16), torch.tensor([3])
        y = function(distribute_tensor(x, line, [Shard(0)]), seed)
        assert y.placements == (Shard(0),)
        assert_close(y.full_tensor(), function(x, seed))


def uneven_in_two_dimensions(square):
    function = nc.jit(lambda x, w: nc.rms_norm(x, w), target="numpy")
    for shape, axis in itertools.product([(5, 3, 8), (1, 4, 8), (3, 1, 8)], (0, 1)):
        x, weight, placements = randn(*shape), randn(8, seed=1), (Shard(0), Shard(axis))
        shared = distribute_tensor(weight.requires_grad_(), square, [R, R])
        y = function(distribute_tensor(x, square, placements), shared)
        assert y.placements == placements
        assert_close(y.full_tensor(), expected := function(x, weight))
        (gradient,) = torch.autograd.grad(loss(y), shared)
        assert_close(gradient.full_tensor(), *torch.autograd.grad(loss(expected), weight))


def axes_of_one_element(line):
    """A batch of one, or one frame: the first rank has it all."""
    shapes = [(1, 4, 2, 6), (2, 4, 1, 6), (1, 4, 1, 1), (2, 4, 6, 1)]
    for shape, groups in itertools.product(shapes, (1, 2, 4)):
        function = nc.jit(lambda x, w, g=groups: nc.group_norm(x, g, w), target="numpy")
        whole = [randn(*s, dtype=torch.float64).requires_grad_() for s in (shape, (4,))]
        expected = function(*whole)
        wanted = torch.autograd.grad(loss(expected), whole)
        for axis in (i for i, size in enumerate(shape) if size == 1):
            pairs = zip(whole, (Shard(axis), R), strict=True)
            given = [distribute_tensor(t.detach(), line, [p]).requires_grad_() for t, p in pairs]
            y = function(*given)
            assert y.placements == (Shard(axis),)
            found = (y, *torch.autograd.grad(loss(y), given))
            assert_close([t.full_tensor() for t in found], [expected, *wanted])


def statistics_and_refusals(line):
    @nc.jit(target="numpy")
    def norm(x, mean, var):
        return nc.batch_norm(x, running_mean=mean, running_var=var)

    whole = [randn(8, 4), torch.zeros(4), torch.ones(4)]
    given = [distribute_tensor(x.clone(), line, [Shard(0) if x.ndim > 1 else R]) for x in whole]
    assert_close([t.full_tensor() for t in (norm(*given), *given)], [norm(*whole), *whole])
    with pytest.raises(nc.NormcError, match="mean: got a plain tensor beside DTensors"):
        norm(given[0], whole[1], given[2])


def sequence_parallel(line):
    def compiled(model):
        torch._dynamo.reset()
        return torch.compile(model, backend="normc", options={"target": "numpy"}, fullgraph=True)

    torch.manual_seed(0)
    model = randomized(nn.Sequential(nn.RMSNorm(8), nn.SiLU(), nn.LayerNorm(8)).double())
    x = randn(2, 12, 8, dtype=torch.float64)
    loss(expected := model(x)).backward()
    for prepare in (nt.convert, compiled, lambda m: compiled(nt.convert(m))):
        twin = parallelize_module(
            copy.deepcopy(model), line, dict.fromkeys("02", SequenceParallel())
        )
        nt.report(clear=True)
        y = prepare(twin)(distribute_tensor(x, line, [Shard(1)]))
        assert y.placements == (Shard(1),)
        assert_close(y.full_tensor(), expected)
        loss(y).backward()
        for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            assert_close(ours.grad.full_tensor(), theirs.grad)
        if prepare is compiled:
            assert [norm.reason for norm in nt.report()] == [None, None]

    nt.report(clear=True)
    by_features = distribute_tensor(x, line, [Shard(2)])
    y = compiled(lambda x: torch.layer_norm(x, (8,)))(by_features)
    assert y.placements == (Shard(2),)
    assert_close(y.full_tensor(), torch.layer_norm(x, (8,)))
    assert [norm.reason for norm in nt.report(clear=True)] == [None]

    def unwrapped(x):  # it may rely on the placement that torch's norm gives
        return torch.layer_norm(x, (8,)).sin().to_local()

    assert_close(compiled(unwrapped)(by_features), unwrapped(by_features))
    assert ["may rely on the gather" in norm.reason for norm in nt.report(clear=True)] == [True]

    def placed(x):
        y = torch.layer_norm(x, (8,))
        return y.redistribute(placements=[Shard(2)]).to_local(), y.full_tensor()

    assert_close(compiled(placed)(by_features), placed(by_features))
    assert [norm.reason for norm in nt.report()] == [None]


def process(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 4, rank)
    inductor.compile_rest = lambda *args: torch._dynamo.lookup_backend("aot_eager")(*args[:2])
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    functions(line, square)
    extensions(line)
    sizes_that_change(line)
    uneven_in_two_dimensions(square)
    axes_of_one_element(line)
    statistics_and_refusals(line)
    sequence_parallel(line)
    distributed.destroy_process_group()


def test_shards_give_what_the_whole_tensor_would(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path,), nprocs=4)
