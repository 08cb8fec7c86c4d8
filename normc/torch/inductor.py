"""All that normc asks of Inductor: to compile the rest of a graph, and to lay out our operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_unflatten


def compile_rest(module: GraphModule, inputs: Sequence[Any], mode: str | None) -> Any:
    patches = torch._inductor.list_mode_options(mode) if mode else None
    return compile_fx(module, inputs, config_patches=patches)


def match_layouts(operator: Any) -> None:
    """Have Inductor give `operator`'s operands of one shape one layout, whichever that is.

    Kernels take any mix of layouts, but slowly. Inductor has mostly yet to compute the operand that
    differs, such as the gradient from a pooling layer, and then this costs nothing.
    """
    lowering.make_fallback(operator, warn=False)
    call = lowering.lowerings[operator]

    def lower(*args: Any) -> Any:
        leaves, tree = tree_flatten(args)
        tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, ir.TensorBox)}
        orders: dict[tuple[Any, ...], Sequence[int]] = {}
        for x in tensors.values():
            fixed = ir.is_storage_and_layout(x) and isinstance(x.get_layout(), ir.FixedLayout)
            if fixed and len(x.get_size()) > 1 and 0 not in x.get_stride():
                order = ir.get_stride_order(x.get_stride(), V.graph.sizevars.shape_env)
                orders.setdefault(tuple(x.get_size()), order)
        for i, x in tensors.items():
            if order := orders.get(tuple(x.get_size()), ()):
                leaves[i] = ir.ExternKernel.require_stride_order(x, order)
        return call(*tree_unflatten(leaves, tree))

    lowering.lowerings[operator] = lower
