"""One small case for each kind of kernel, with the schedule that asks for it."""

from dataclasses import dataclass

import torch

import normc as nc
from normc.schedules.cost import Estimate
from tests import support

S = nc.Schedule()
ROW, COLUMN = S.template("row").vectorize(8), S.template("column").vectorize(8)


def _layer(library, x, weight, bias):
    return library.layer_norm(x, weight, bias)


def _group(library, x, weight, bias):
    return library.group_norm(x, 4, weight, bias)


def _channels(library, x, weight, bias):
    return library.layer_norm(x, weight, bias, axes=1)


def _batch(library, x, weight, bias):
    return library.batch_norm(x, weight, bias)


@dataclass(frozen=True)
class Plan:
    norm: object
    shape: tuple
    schedule: nc.Schedule
    marks: tuple  # what shows in the source that the plan was taken, forward or backward
    last: bool = False
    turned: bool = False  # the output takes the other layout

    def body(self, x, weight, bias):
        y = nc.silu(self.norm(nc, x, weight, bias))
        return y.with_layout("contiguous" if self.last else "channels_last") if self.turned else y

    def reference(self, x, weight, bias):
        return torch.nn.functional.silu(self.norm(support, x, weight, bias))

    def operands(self, device="cpu"):
        x = support.randn(*self.shape, dtype=torch.bfloat16, device=device) + 3
        weight, bias = support.randn(2, self.shape[1], device=device, seed=1) / 4
        return support.channels_last(x) if self.last else x, 1 + weight, bias.clone()


ROWS, ODD, IMAGES = (21, 1024), (21, 1003), (5, 40, 16, 24)
WINDOW = ("request(chunk - WINDOW)",)
PLANS = {
    "short rows": Plan(_layer, (67, 64), ROW.threads(64).rows(8), ("warp_all_reduce<LANES>",)),
    "registers": Plan(_layer, ROWS, ROW.threads(64).rows(1).hold("registers"), ("keep_packed",)),
    "shared": Plan(
        _layer, ROWS, ROW.threads(64).rows(2).hold("shared"), ("copy_to_shared<", "workers")
    ),
    "memory": Plan(
        _layer,
        ROWS,
        ROW.threads(32).rows(1).hold("memory").cluster(1).split(1).unroll(1),
        ("++chunk",),
    ),
    "ragged": Plan(_layer, ODD, ROW.threads(64).rows(1).hold("registers"), ("load_shifted<",)),
    "ragged shared": Plan(_layer, ODD, ROW.threads(128).rows(2).hold("shared"), ("has_edge",)),
    "ragged cluster": Plan(_layer, ODD, ROW.threads(32).cluster(3), ("cluster_all_reduce<",)),
    "cluster": Plan(
        _layer, ROWS, ROW.threads(32).hold("shared").cluster(2), ("cluster_all_reduce<",)
    ),
    "gang": Plan(_layer, ROWS, ROW.threads(32).gang(4), ("gang_all_reduce<",)),
    "split": Plan(_layer, (3, 17000), ROW.threads(32).split(65), ("_combine1", "_map2")),
    "merged inline": Plan(_layer, ODD, ROW.threads(32).split(3), ("merge_partials<",)),
    "groups": Plan(_group, IMAGES, ROW.rows(10).threads(160), ("group_all_reduce<",)),
    "persistent": Plan(
        _group, IMAGES, ROW.rows(10).hold("shared").persistent(True).cluster(2), ("request(job",)
    ),
    "groups in a gang": Plan(
        _group, IMAGES, ROW.rows(10).hold("shared").gang(2), ("gang_all_reduce<",)
    ),
    "batch rows": Plan(_batch, (6, 5, 7, 7), S.template("row").split(1), ("_row",)),
    "column": Plan(
        _group, IMAGES, COLUMN.rows(40).hold("registers"), ("column_all_reduce<",), True
    ),
    "column cluster": Plan(
        _group,
        IMAGES,
        COLUMN.rows(40).threads(64).hold("shared").cluster(4),
        ("cluster_all_reduce<",),
        True,
    ),
    "persistent column": Plan(
        _group,
        IMAGES,
        COLUMN.rows(40).threads(64).hold("shared").persistent(True),
        ("request(job",),
        True,
    ),
    "column gang": Plan(
        _batch, IMAGES, COLUMN.rows(8).threads(32).gang(3), ("gang_all_reduce<",), True
    ),
    "window": Plan(
        _layer, (2, 130_003), ROW.threads(256).hold("shared").gang(1).cluster(1).backward(S), WINDOW
    ),
    "window in a gang": Plan(
        _group, (1, 40, 96, 70), COLUMN.rows(40).threads(256).hold("shared").gang(2), WINDOW, True
    ),
    "column sums": Plan(
        _channels, (3, 20, 8, 11), S.backward(COLUMN.rows(64).combine(True).split(1)), ("tile_sum",)
    ),
    "column split": Plan(_group, IMAGES, COLUMN.rows(8).split(3), ("_combine1", "_map2"), True),
    "column merged inline": Plan(
        _group, IMAGES, COLUMN.rows(40).split(3), ("merge_partials<",), True
    ),
    "three channels": Plan(_batch, (4, 3, 16, 24), COLUMN, ("group_all_reduce<",), True),
    "transposed": Plan(_group, IMAGES, COLUMN.rows(40), ("[VECTOR][VECTOR]",), True, True),
    "transposed back": Plan(_group, IMAGES, COLUMN.rows(40), ("_data[j][i]",), False, True),
}


def prefer(monkeypatch, wanted):
    """Make the planner take a kernel for which `wanted(estimate, geometry)` holds, if it can."""
    time = Estimate.time
    monkeypatch.setattr(Estimate, "time", lambda *given: time(*given) + 1e3 * (not wanted(*given)))


def check(plan, target, device="cpu"):
    """Hold the output and all gradients to the reference."""
    operands = [operand.requires_grad_() for operand in plan.operands(device)]
    y = nc.jit(plan.body, target=target, schedule=plan.schedule)(*operands)
    support.assert_matches(y, plan.reference(*operands))
    dy = torch.empty_like(y).copy_(support.randn(*y.shape, seed=2))
    exact = support.gradients(plan.reference, operands, dy)
    for gradient, expected in zip(torch.autograd.grad(y, operands, dy), exact, strict=True):
        support.assert_accurate(gradient, expected)
