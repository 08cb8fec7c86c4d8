"""All that normc asks of Inductor: to compile the rest of a graph, and to call our operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from normc.errors import BadType
from normc.torch import library, private
from normc.torch.dynamo import ahead
from normc.torch.private import inductor_ir as ir
from normc.torch.private import virtualized as V


def settings(options: Mapping[str, Any], mode: str | None) -> dict[str, Any]:
    """Inductor's own among `options`, over those of `mode`, spelled as its config has them."""
    config = private.inductor_config.get_config_copy()
    found = dict(private.mode_options(mode)) if mode else {}
    for key, value in options.items():
        if (name := key.replace("-", "_")) in config:
            if isinstance(config[name], bool) and not isinstance(value, int):
                raise BadType(f"options: {key}: got {value!r}, expected True or False")
            found[name] = value
    return found


def wake_workers(inputs: Sequence[Any]) -> None:
    """As `compile_rest` would, but sooner, so that they start while the graph is rewritten."""
    if any(getattr(x, "is_cuda", False) for x in inputs):
        private.AsyncCompile.wakeup()


def compile_rest(module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    register()
    return private.compile_fx(module, inputs, config_patches=settings)


@functools.cache
def register() -> None:
    """Have Inductor's Python wrappers call the operator's kernels past the dispatcher.

    A wrapper from the disk cache finds them by their names too.
    """
    for operator, run in library.KERNELS.items():
        _register(operator, run)


def _register(operator: Any, run: Callable[..., Any]) -> None:
    name = "normc_" + operator.name().partition("::")[2]
    setattr(private.extern_kernels, name, run)
    private.make_fallback(operator, warn=False)
    fallback = private.lowerings[operator]

    def lower(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_matching_layouts((args, kwargs))
        start, python = len(V.graph.operations), not (V.graph.cpp_wrapper or V.graph.fx_wrapper)
        results = fallback(*args, **kwargs)
        for op in V.graph.operations[start:]:
            if isinstance(op, ir.MultiOutput):
                # A new vector has only one possible layout, so there is nothing to assert.
                op.skip_size_stride_alignment_checks = sum(n != 1 for n in op.get_size()) < 2
            elif isinstance(op, ir.FallbackKernel) and op.op_overload is operator:
                ahead.start(args[0], op.inputs)
                if python:
                    op.set_python_kernel_name(f"extern_kernels.{name}")
        return results

    private.lowerings[operator] = lower


def _with_matching_layouts(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Have operands that Inductor has yet to compute take the layout of others of their shape.

    Kernels take any mix of layouts, and do so faster than a copy would be, but one layout is best.
    """
    leaves, tree = private.pytree.tree_flatten(args)
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, ir.TensorBox)}
    orders: dict[tuple[Any, ...], Sequence[int]] = {}
    for x in tensors.values():
        if _is_fixed(x) and len(x.get_size()) > 1 and 0 not in x.get_stride():
            order = ir.get_stride_order(x.get_stride(), V.graph.sizevars.shape_env)
            orders.setdefault(tuple(x.get_size()), order)
    for i, x in tensors.items():
        if (order := orders.get(tuple(x.get_size()), ())) and not _is_fixed(x):
            leaves[i] = ir.ExternKernel.require_stride_order(x, order)
    return tuple(private.pytree.tree_unflatten(leaves, tree))


def _is_fixed(x: Any) -> bool:
    return ir.is_storage_and_layout(x) and isinstance(x.get_layout(), ir.FixedLayout)
