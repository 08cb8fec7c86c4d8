"""DDP, FSDP2 and SyncBatchNorm, in two gloo processes. They share the GPU for the last."""

import copy
import datetime

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import normc.torch as nt
from normc.torch.dynamo import inductor
from tests.support import randn
from tests.torch.twins import assert_twins, randomized


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv1d(4, 4, 1), norm, nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return self.last(nn.functional.silu(self.norm(self.first(x))))


class Shifted(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) + 1


def sample(rows, seed):
    return randn(rows, 4, 3, dtype=torch.float64, seed=seed)


def synchronized(rank, sizes, device):
    """Each process gets its slice of what one batch norm gives for the whole batch."""
    whole = randomized(nn.Sequential(nn.BatchNorm1d(4), nn.SiLU()).to(device, torch.float64))
    ours = nt.SyncBatchNorm(4, activation="silu", device=device, dtype=torch.float64)
    ours.load_state_dict(whole[0].state_dict())
    x, dy = sample(sum(sizes), 0).to(device) + 100, sample(sum(sizes), 1).to(device)
    y = whole(x.requires_grad_())
    y.backward(dy)
    part = x.detach().split(sizes)[rank].requires_grad_()
    result = ours(part)
    result.backward(dy.split(sizes)[rank])
    torch.testing.assert_close(
        (result, part.grad), (y.split(sizes)[rank], x.grad.split(sizes)[rank])
    )
    torch.testing.assert_close(ours.state_dict(), whole[0].state_dict())
    for mine, theirs in zip(ours.parameters(), whole.parameters(), strict=True):
        distributed.all_reduce(mine.grad)
        torch.testing.assert_close(mine.grad, theirs.grad)


def one_graph(rank):
    norm, x = nt.SyncBatchNorm(4, activation="silu").double(), sample(3, rank).requires_grad_()
    twin = torch.compile(copy.deepcopy(norm), backend="aot_eager", fullgraph=True)
    assert_twins(twin, norm, x)


def refusals(rank):
    x = sample(3, rank).requires_grad_()
    with pytest.raises(ValueError, match="eps: got 0"):
        nt.SyncBatchNorm(4, eps=0).double()(x)


def data_parallel(rank, wrap, norm):
    """Gradients are the mean over the processes of those of the whole batch."""
    torch.manual_seed(0)
    model = randomized(Block(norm).double())
    x, twin = sample(4, 0), wrap(copy.deepcopy(model))
    (model(x).square().sum() / 2).backward()
    twin(x.chunk(2)[rank]).square().sum().backward()
    for mine, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        whole = mine.grad.full_tensor() if hasattr(mine.grad, "full_tensor") else mine.grad
        torch.testing.assert_close(whole, theirs.grad)


def process(rank, folder, device):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    inductor.compile_rest = lambda *args: torch._dynamo.lookup_backend("aot_eager")(*args[:2])
    for sizes in ([3, 3], [1, 4], [0, 3]):
        synchronized(rank, sizes, device)

    def compiled(model):
        torch._dynamo.reset()
        return torch.compile(model, backend="normc", options={"target": "numpy"})

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    def replicated(model):  # Dynamo cuts the graph at each bucket
        distributed._DEFAULT_FIRST_BUCKET_BYTES = 1
        return DistributedDataParallel(model, bucket_cap_mb=1e-5)

    for parallel in (replicated, sharded):
        data_parallel(rank, lambda m, p=parallel: p(nt.convert(m)), nn.GroupNorm(2, 4))
        data_parallel(rank, lambda m, p=parallel: compiled(p(m)), nn.GroupNorm(2, 4))
        assert [n.reason for n in nt.report(clear=True) if n.by == "backend"] == [None]
    synchronize = nt.SyncBatchNorm.convert_sync_batchnorm
    for outer in (lambda m: m, compiled):
        data_parallel(
            rank, lambda m, o=outer: o(DistributedDataParallel(synchronize(m))), nn.BatchNorm1d(4)
        )
    data_parallel(rank, lambda m: DistributedDataParallel(synchronize(m)), Shifted(4))
    activated, by_torch = nt.BatchNorm1d(4, activation="tanh"), nn.SyncBatchNorm
    data_parallel(
        rank, lambda m: DistributedDataParallel(by_torch.convert_sync_batchnorm(m)), activated
    )
    one_graph(rank)
    refusals(rank)
    distributed.destroy_process_group()


def test_two_processes_train_as_one_would(tmp_path, device):
    torch.multiprocessing.spawn(process, (tmp_path, device), nprocs=2)
