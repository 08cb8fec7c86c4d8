"""All that normc asks of Inductor: to compile the rest of a graph, and to call our operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.utils._pytree import tree_flatten, tree_unflatten


def compile_rest(module: GraphModule, inputs: Sequence[Any], mode: str | None) -> Any:
    patches = torch._inductor.list_mode_options(mode) if mode else None
    return compile_fx(module, inputs, config_patches=patches)


def register(operator: Any, run: Callable[..., Any]) -> None:
    """Have Inductor's Python wrappers call `run`, the kernel of `operator`, past the dispatcher.

    A wrapper from the disk cache finds `run` by its name too.
    """
    name = "normc_" + operator.name().partition("::")[2]
    setattr(extern_kernels, name, run)
    lowering.make_fallback(operator, warn=False)
    fallback = lowering.lowerings[operator]

    def lower(*args: Any) -> Any:
        args = _with_matching_layouts(args)
        start, python = len(V.graph.operations), not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        results = fallback(*args)
        for op in V.graph.operations[start:]:
            if isinstance(op, ir.MultiOutput):
                # A new vector has only one possible layout, so there is nothing to assert.
                op.skip_size_stride_alignment_checks = sum(n != 1 for n in op.get_size()) < 2
            elif isinstance(op, ir.FallbackKernel) and op.op_overload is operator and python:
                op.set_python_kernel_name(f"extern_kernels.{name}")
        return results

    lowering.lowerings[operator] = lower


def _with_matching_layouts(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Have operands that Inductor has yet to compute take the layout of others of their shape.

    Kernels take any mix of layouts, and do so faster than a copy would be, but one layout is best.
    """
    leaves, tree = tree_flatten(args)
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, ir.TensorBox)}
    orders: dict[tuple[Any, ...], Sequence[int]] = {}
    for x in tensors.values():
        if _is_fixed(x) and len(x.get_size()) > 1 and 0 not in x.get_stride():
            order = ir.get_stride_order(x.get_stride(), V.graph.sizevars.shape_env)
            orders.setdefault(tuple(x.get_size()), order)
    for i, x in tensors.items():
        if (order := orders.get(tuple(x.get_size()), ())) and not _is_fixed(x):
            leaves[i] = ir.ExternKernel.require_stride_order(x, order)
    return tree_unflatten(leaves, tree)


def _is_fixed(x: ir.TensorBox) -> bool:
    return ir.is_storage_and_layout(x) and isinstance(x.get_layout(), ir.FixedLayout)
