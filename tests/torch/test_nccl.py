"""DDP and FSDP2 over NCCL with one rank, in a process of their own."""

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
from tests.torch.twins import randomized


class Chain(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph in torch's own code
        for layer in self:
            x = layer(x)
        return x


def network(device):
    """The group norm's rows are long enough to be split between blocks."""
    torch.manual_seed(0)
    first = Chain(nn.Conv2d(4, 8, 1), nn.GroupNorm(2, 8), nn.SiLU())
    second = Chain(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.LayerNorm(128))
    return randomized(nn.Sequential(first, second).to(device, torch.float64))


def sharded(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (1,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend="normc")


def train(model, device):
    """The outputs of three steps, and the parameters and buffers that they leave."""
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
    for seed in range(3):
        x, dy = (randn(2, n, 128, 128, dtype=torch.float64, seed=seed).to(device) for n in (4, 8))
        optimizer.zero_grad()
        results.append(model(x))
        (results[-1] * dy).mean().backward()
        optimizer.step()
    state = (*model.parameters(), *model.buffers())
    return results, [x.full_tensor() if hasattr(x, "full_tensor") else x for x in state]


def process(rank, folder, backend, device):
    if device == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group(backend, f"file://{folder}/store", timeout, 1, rank)
    inductor.compile_rest = lambda *args: torch._dynamo.lookup_backend("aot_eager")(*args[:2])
    model = network(device)
    expected = train(copy.deepcopy(model), device)
    for parallel in (DistributedDataParallel, sharded):
        converted = nt.SyncBatchNorm.convert_sync_batchnorm(nt.convert(copy.deepcopy(model)))
        torch.testing.assert_close(train(parallel(converted), device), expected)
        twin = compiled(parallel(copy.deepcopy(model)))
        torch.testing.assert_close(train(twin, device), expected)
        assert {norm.reason for norm in nt.report(clear=True)} == {None}, parallel
    distributed.destroy_process_group()


@pytest.mark.gpu
def test_ddp_and_fsdp_train_as_plain_torch_does(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path, "nccl", "cuda"), nprocs=1)
