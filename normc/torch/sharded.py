"""Calls on DTensors. Each rank runs the kernels on its own shards, as far as the program allows.

Statistics over a sharded axis cross the ranks. Along a dimension of the mesh where a rank would
need another's elements themselves, the inputs are gathered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from normc.api.calls import keep
from normc.api.function import Function
from normc.errors import BadType, BadValue
from normc.ir.layout import dense_strides, memory_order
from normc.ir.program import Program
from normc.ir.ranks import Ranks
from normc.ir.sizes import ceil_div
from normc.passes.sharding import Local, Share, localized, specialized
from normc.torch import fakes
from normc.torch.stored import function_of, text_of

Placements = tuple[Placement, ...]


class Plan(NamedTuple):
    program: Program  # of this rank's shards
    inputs: list[Placements]  # that each input must have
    outputs: list[Placements]


def call(function: Function, arguments: Sequence[Any]) -> list[DTensor]:
    """`function` has no updates."""
    program, mesh = function.program, _mesh(function.program, arguments)
    whole = [Replicate()] * mesh.ndim
    arguments = [DTensor.from_local(x, mesh, whole) if _is_local(x) else x for x in arguments]
    tensors = [x for x in arguments if isinstance(x, DTensor)]
    shapes = [tuple(map(int, x.shape)) for x in tensors]  # a tracer comes to guard on them
    key = (mesh, *_groups(mesh), *shapes, *((x.dtype, x.placements) for x in tensors))
    if not (known := function.derived.get(key)):
        found = plan(program, arguments)
        local = function_of(text_of(function.derive(found.program)), mesh.device_type == "cuda")
        values = {name: int(size) for name, size in fakes.symbols(program, tensors).items()}
        sizes = [[fakes.evaluate(n, values) for n in out.node.shape] for out in program.outputs]
        known = keep(function.derived, key, (found, local, sizes))
    found, local, sizes = known

    split = [any(p.is_shard() for p in along) for along in zip(*found.inputs, strict=True)]
    given = list(arguments)
    for i, (x, wanted) in enumerate(zip(arguments, found.inputs, strict=True)):
        if isinstance(x, DTensor):
            # Each rank's gradient of an input that all hold is only its own rows' part.
            pairs = zip(wanted, split, strict=True)
            of_gradient = [Partial() if cut and not p.is_shard() else p for p, cut in pairs]
            x = x if x.placements == wanted else x.redistribute(placements=wanted)
            given[i] = x.to_local(grad_placements=of_gradient)
    results = zip(local.call(given), found.outputs, sizes, strict=True)
    return [_joined(y, mesh, placements, shape) for y, placements, shape in results]


def _groups(mesh: Any) -> list[Ranks]:
    return [Ranks(mesh.get_group(dim).group_name, mesh.size(dim)) for dim in range(mesh.ndim)]


def _is_local(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, DTensor)


def _mesh(program: Program, arguments: Sequence[Any]) -> Any:
    mesh = next(x.device_mesh for x in arguments if isinstance(x, DTensor))
    for node, x in zip(program.inputs, arguments, strict=True):
        if _is_local(x) and x.numel() != 1:
            raise BadType(f"{node.name}: got a plain tensor beside DTensors, expected a DTensor")
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise BadValue(f"{node.name}: got a DTensor on {x.device_mesh}, expected {mesh}")
    if program.crosses_ranks:
        raise BadValue("process_group: got one with a DTensor, whose mesh takes its place")
    if mesh.get_coordinate() is None:
        raise BadValue("got DTensors on a mesh that this rank is no part of")
    return mesh


def _joined(y: Tensor, mesh: Any, placements: Placements, shape: Sequence[int]) -> DTensor:
    order = memory_order([*map(fakes.hint, y.shape)], [*map(fakes.hint, y.stride())])
    stride = dense_strides(shape, range(y.ndim) if y.is_contiguous() else order)
    return DTensor.from_local(y, mesh, placements, shape=tuple(shape), stride=stride)  # type: ignore[arg-type]


def plan(program: Program, arguments: Sequence[Any]) -> Plan:
    """Every rank comes to the same placements."""
    tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, DTensor)}
    mesh = next(iter(tensors.values())).device_mesh
    arrays = [x for x in arguments if isinstance(x, Tensor)]
    values = {name: fakes.hint(size) for name, size in fakes.symbols(program, arrays).items()}
    inputs: list[Placements] = [()] * len(arguments)
    outputs: list[Placements] = [()] * len(program.outputs)
    largest_first = sorted(tensors.items(), key=lambda pair: -fakes.hint(pair[1].numel()))
    programs = [program]  # this rank's, and then one for each other length that shards have
    for dim, (rank, ranks) in enumerate(
        zip(mesh.get_coordinate() or (), _groups(mesh), strict=True)
    ):
        placed = ((i, x.placements[dim]) for i, x in largest_first)
        axes = {i: p.dim for i, p in placed if type(p) is Shard}
        found = _agreed(programs, axes, rank, ranks, values)
        if not found:  # if the inputs disagree, the largest has its way
            axes = dict([*axes.items()][:1])
            found = _agreed(programs, axes, rank, ranks, values)
        programs = [local.program for local in found] or programs
        for i in range(len(inputs)):
            inputs[i] += (Shard(axes[i]) if found and i in axes else Replicate(),)
        for i in range(len(outputs)):
            axis = found[0].axes[i] if found else None
            outputs[i] += (Replicate() if axis is None else Shard(axis),)
    return Plan(programs[0], inputs, outputs)


def _agreed(
    programs: list[Program], axes: dict[int, int], rank: int, ranks: Ranks, values: dict[str, int]
) -> list[Local]:
    """A part for each length of shard, with this rank's first. Empty unless all are cut alike."""
    found = []
    for program in programs if axes else ():
        size = _sharded_sizes(program, axes, values)[0]
        by_length = {
            _chunk(size, r, ranks.size).length: r for r in (rank, *range(ranks.size), rank)
        }
        found += [_localized(program, axes, r, ranks, values) for r in by_length.values()]
    parts = [local for local in found if local]
    return parts if len(parts) == len(found) and len({p.axes for p in parts}) == 1 else []


def _chunk(size: int, rank: int, ranks: int) -> Share:
    """As torch.chunk cuts it."""
    length = ceil_div(size, ranks)
    start = min(rank * length, size)
    return Share(start, min(length, size - start), size)


def _localized(
    program: Program, axes: dict[int, int], rank: int, ranks: Ranks, values: dict[str, int]
) -> Local | None:
    size, *others = _sharded_sizes(program, axes, values)
    if not size % ranks.size:
        return localized(program, axes, Share(rank, 1, ranks.size), values, ranks)
    program = specialized(program, values)
    found = localized(program, axes, _chunk(size, rank, ranks.size), {}, ranks)
    pairs = zip(program.outputs, found.axes if found else (), strict=False)
    # The chunks of a longer axis would begin elsewhere.
    lengths = {out.node.shape[axis] for out, axis in pairs if axis is not None}
    return found if {size} >= {*others, *lengths} else None


def _sharded_sizes(program: Program, axes: dict[int, int], values: dict[str, int]) -> list[int]:
    return [fakes.evaluate(program.inputs[i].shape[axis], values) for i, axis in axes.items()]
