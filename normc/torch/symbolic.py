"""Call a jit function on a tracer's fake tensors, whose sizes may be symbolic."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from normc.api import tracing
from normc.api.constants import is_constant
from normc.api.function import Function
from normc.api.jit import Jit
from normc.api.tracing import Array, Leaf, Static, describe, flatten, name_of
from normc.api.watching import Watch
from normc.errors import BadValue, NeedsStaticSize
from normc.torch import private
from normc.torch.fakes import expression, hint, specialize
from normc.torch.stored import function_of, text_of


class Trace(NamedTuple):
    traced: tracing.Trace
    arguments: list[Any]  # of the program
    leaves: list[Leaf]
    values: Mapping[str, int]  # of the symbols, in the call that is being compiled
    state: Watch


def call(function: Jit, args: Any, kwargs: Any, out: Any) -> tuple[Any, tracing.Trace]:
    """What the function returns, and its trace."""
    if out is not None:
        raise BadValue(
            "out: got it under torch.compile or torch.export, expected none: they place results"
        )
    args, kwargs = private.pytree.tree_map(specialize, (args, kwargs))
    traced, arguments, *_ = trace(function, args, kwargs)
    traced.check_views(arguments, lambda x: (x.shape, x.stride()))
    on_gpu = any(getattr(x, "is_cuda", False) for x in arguments)
    options = function.options
    options = replace(options, target=options.target or ("cuda" if on_gpu else "cpu"))
    # Tracers call several times, and the text finds what earlier calls have derived.
    outputs = function_of(text_of(Function(traced.program, options)), on_gpu).call(arguments)
    return traced.rebuild(traced.arrays(outputs, arguments)), traced


def trace(function: Jit, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Trace:
    """The tracer comes to guard on each size whose value the function needs."""
    form = function.form(args, kwargs)
    tree, given = flatten(form.arrange(args, kwargs))
    described = [leaf for leaf, _ in map(describe, given, form.names(tree))]
    state = form.watch(tree, given, described)
    while True:
        symbols: dict[object, tuple[str, Any]] = {}
        leaves = [
            leaf._replace(shape=_shape(leaf.shape, symbols)) if type(leaf) is Array else leaf
            for leaf in described
        ]
        sizes = dict(symbols.values())
        values = {name: hint(size) for name, size in sizes.items()}
        known = {name: size for name, size in sizes.items() if size.node.hint is not None}
        try:
            name = name_of(function.function)
            with private.without_dispatch_modes():  # the body may read real tensors
                traced = tracing.trace(form, tree, leaves, name, values, state)
            if len(known) == len(sizes) and not is_constant(function.function):
                traced.program.check_sizes(sizes)  # the user's code may handle a refusal
        except Exception as error:
            named = error.symbols if isinstance(error, NeedsStaticSize) else known
            if not (culprits := [size for name, size in known.items() if name in named]):
                raise
            # torch gives each input its own symbols, and learns here which must be equal.
            if not any(_equated(*pair) for pair in itertools.combinations(culprits, 2)):
                for size in culprits:
                    specialize(size)
        else:
            pairs = zip(given, leaves, strict=True)
            inputs = [value for value, leaf in pairs if type(leaf) is not Static]
            arguments = tracing.arguments(traced.program, inputs)
            return Trace(traced, arguments, leaves, values, state)


def _equated(a: Any, b: Any) -> bool:
    """Whether they have become one symbol, by a guard that they are equal."""
    return hint(a) == hint(b) and bool(a == b) and expression(a) == expression(b)


def _shape(
    shape: Sequence[int | str | torch.SymInt], symbols: dict[object, tuple[str, Any]]
) -> tuple[int | str, ...]:
    def dim(size: Any) -> int | str:
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        return symbols.setdefault(expr, (f"n{len(symbols)}", size))[0]

    return tuple(map(dim, shape))
