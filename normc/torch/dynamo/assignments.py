"""The writes to a region's inputs that its kernels can make, as to a KV cache or a residual."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from normc.torch.dynamo import nodes
from normc.torch.dynamo.nodes import example, is_call, op_of, operand
from normc.torch.dynamo.signatures import bind


class Assignment(NamedTuple):
    """`operand(node)[key] = source`. Without a source, the node is arithmetic in place."""

    key: tuple[Any, ...]
    source: Any

    @property
    def axis(self) -> int | None:
        """The place in `key` of a tensor of positions. Whole slices stand round it."""
        return next((i for i, item in enumerate(self.key) if nodes.is_plain(item)), None)


def assignment(node: Node) -> Assignment | None:
    """None for a write that autograd must follow, or that only the node's own users see."""
    if (
        not nodes.is_in_place(node)
        or "normc_pure" in node.meta
        or not nodes.is_plain(operand(node))
    ):
        return None
    if any(getattr(example(n), "requires_grad", False) for n in node.all_input_nodes):
        return None
    whole, rank = slice(None), example(operand(node)).ndim
    if is_call(node, "setitem"):
        _, index, source = node.args
        found = Assignment(index if isinstance(index, tuple) else (index,), source)
    elif op_of(node) == "copy" and (given := bind(node, "input", "src")):
        found = Assignment((...,), given["src"])
    elif op_of(node) == "index_copy" and (given := bind(node, "input", "dim", "index", "source")):
        if not isinstance(given["dim"], int) or not rank or example(given["index"]).ndim != 1:
            return None
        found = Assignment((*[whole] * (given["dim"] % rank), given["index"]), given["source"])
    else:
        return Assignment((...,), None) if op_of(node) in ("add", "sub", "mul") else None
    if not nodes.is_plain(found.source):
        return None
    if found.axis is None:
        return found
    # Of two writes to one place, torch promises the last only in its deterministic mode.
    others = [item for i, item in enumerate(found.key) if i != found.axis]
    only_slices = all(isinstance(item, slice) and item == whole for item in others)
    return found if only_slices and not torch.are_deterministic_algorithms_enabled() else None
