"""`normc::call`, the operator by which torch sees any compiled function. It carries its program.

It stands in exported programs, which users store, and decomposes to torch's own ops. Its other
forms have the same kernels and rules, and are never exported:

    launch           in any other trace. It has no decomposition, so a compiler keeps the kernels.
    launch_writing0  and so on: the same, for a program that writes inputs and has so many outputs.
    region           in the backend's graphs, until AOTAutograd puts a launch in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normc.api.function import Function
from normc.errors import BadValue
from normc.ir.dtypes import FLOAT8_E8M0
from normc.ir.program import Program
from normc.torch import collectives, fakes, writes
from normc.torch.copies import to_tensor
from normc.torch.stored import function_of, text_of

LIBRARY = torch.library.Library("normc", "FRAGMENT")
KERNELS: dict[Any, Callable[..., Any]] = {}  # by operator
_PARAMETERS = "str program, Tensor[] inputs, float[] scalars"
_MOST_OUTPUTS = 8  # beside writes in place


def call(function: Function, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """As `function.run`, but through the dispatcher. The arguments are tensors and floats."""
    program, exporting = function.program, torch.compiler.is_exporting()
    if program.crosses_ranks and not exporting:  # a compiler must see the collectives
        return collectives.run(function, arguments)
    text, inputs, scalars, written = operands(function, arguments)
    if not written:
        return tuple((EXPORTED if exporting else LAUNCH)(text, inputs, scalars))
    if exporting or len(program.outputs) > _MOST_OUTPUTS:
        return writes.copying(call, function, arguments, keep_old=False)
    results = _WRITERS[len(program.outputs)](text, _as_bytes(inputs), scalars, _as_bytes(written))
    results = (results,) if isinstance(results, Tensor) else results or ()
    return tuple(
        x.view(torch.float8_e8m0fnu) if output.node.dtype is FLOAT8_E8M0 else x
        for x, output in zip(results, program.outputs, strict=True)
    )


def _as_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inductor cannot lower an operator that writes if it takes or gives a float8_e8m0fnu."""
    return [x.view(torch.uint8) if x.dtype is torch.float8_e8m0fnu else x for x in tensors]


def operands(function: Function, arguments: Sequence[Any]) -> tuple[str, Any, Any, Any]:
    """The operator's program, inputs, scalars and written inputs."""
    states = [state for state, _ in function.program.updates]
    inputs: list[Any] = []
    scalars: list[Any] = []
    written: list[Any] = []
    for node, x in zip(function.program.inputs, arguments, strict=True):
        (scalars if node.op == "scalar" else written if node in states else inputs).append(x)
    return text_of(function), inputs, scalars, written


def with_tensors(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with a copy in place of each array of another library."""
    device = next(x.device for x in arguments if isinstance(x, Tensor))
    found = list(arguments)
    for i, (node, x) in enumerate(zip(program.inputs, arguments, strict=True)):
        if node.op == "input" and not isinstance(x, Tensor):
            if any(node is state for state, _ in program.updates):
                raise BadValue(
                    f"{node.name}: got a {type(x).__name__} under a tracer or a mode of torch's, "
                    "which could not see its update; expected a tensor"
                )
            found[i] = to_tensor(x, node.name, device)
    return found


def bound(
    text: str, inputs: list[Tensor], scalars: list[float], written: Sequence[Tensor] = ()
) -> tuple[Function, list[Any]]:
    """Undoes `operands`."""
    function = function_of(text, (inputs or written)[0].is_cuda)
    if not scalars and not written:
        return function, inputs
    if not (places := function.derived.get("places")):
        program = function.program
        states = [state for state, _ in program.updates]
        given = sorted(program.inputs, key=lambda node: (node in states, node.op == "scalar"))
        places = function.derived["places"] = [*map(given.index, program.inputs)]
    values = [*inputs, *scalars, *written]
    return function, [values[i] for i in places]


def packed(operator: Any, results: Sequence[Tensor]) -> Any:
    """The results in the form that the operator's schema has."""
    if operator not in _WRITERS:
        return list(results)
    results = _as_bytes(results)
    return results[0] if len(results) == 1 else tuple(results) or None


def _define(name: str, schema: str, run: Callable[..., Any]) -> Any:
    # Without the tag, Inductor puts a transposing copy on each side when it changes layouts.
    LIBRARY.define(name + schema, tags=(torch.Tag.flexible_layout,))
    operator = getattr(torch.ops.normc, name).default

    def fake(*given: Any) -> Any:
        function, arguments = bound(*given)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        for node, x in zip(function.program.arrays, tensors, strict=True):
            if x.is_meta != tensors[0].is_meta:  # one is enough for torch to choose this kernel
                got = f"got a tensor on {x.device}, expected one on {tensors[0].device}"
                raise BadValue(f"{node.name}: {got}, like the first")
        return packed(operator, fakes.outputs(function.program, tensors))

    LIBRARY.impl(name, run, "CPU")
    LIBRARY.impl(name, run, "CUDA")
    LIBRARY.impl(name, fake, "Meta")
    KERNELS[operator] = run
    return operator


def _run(*given: Any) -> tuple[Tensor, ...]:
    function, arguments = bound(*given)
    return function.run(arguments)


def _run_writing(*given: Any) -> Any:
    return packed(_WRITERS[0], _run(*given))


# `dispatch` gives these two their kernels, which call the others.
LIBRARY.define(f"call({_PARAMETERS}) -> Tensor[]")
LIBRARY.define(f"region({_PARAMETERS}, Tensor(a!)[] written) -> Tensor[]")
EXPORTED, REGION = torch.ops.normc.call.default, torch.ops.normc.region.default

LAUNCH = _define("launch", f"({_PARAMETERS}) -> Tensor[]", _run)
# Functionalization takes an operator that writes only if its results are no list.
_WRITERS = [
    _define(
        f"launch_writing{count}",
        f"({_PARAMETERS}, Tensor(a!)[] written) -> ({', '.join(['Tensor'] * count)})",
        _run_writing,
    )
    for count in range(_MOST_OUTPUTS + 1)
]
