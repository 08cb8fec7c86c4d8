"""Record the tensor ops of one call of a `forward`, as a graph like Dynamo's, on fake tensors."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from normc.torch import private
from normc.torch.dynamo.nodes import example
from normc.torch.modes import PLAIN
from normc.torch.recognition import recipes
from normc.torch.recognition.standins import Reads, Refused, real, refuse, refusing

# A trace serves only calls for which these are the same.
_KINDS = ("dtype", "device", "ndim", "dim", "is_cuda", "is_cpu", "is_floating_point")
_SIZES = ("shape", "size", "numel", "stride", "is_contiguous")
_OPERATORS = ("add", "sub", "mul", "truediv", "pow")


class Trace(NamedTuple):
    """`test(module, args, kwargs)` gives the tensors for `function`, if the trace is right there.

    It does not test the arguments' dtypes, devices and layouts, nor the state of autocast.
    """

    test: Callable[..., tuple[Tensor, ...] | None]
    function: Callable[..., Tensor] | None  # None if the call is left to torch, for `reason`
    reason: str | None
    sized: bool  # whether it is right only for these very sizes
    failed: bool = False  # whether `forward` raised an error
    kind: str = "norm"
    ops: tuple[str, ...] = ()
    alone: bool = False  # whether the norm is its only op
    unsaved: tuple[int, ...] = ()  # the inputs that are arguments which `forward` would not save


@private.without_dispatch_modes()  # they would see the fake ops, and only in the first call
def trace(
    forward: Callable[..., Any],
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    trial: bool = False,
) -> Trace:
    """In a trial each tensor counts as a plain one on the CPU, wherever the model is just now."""
    recorder = _Recorder(trial)
    try:
        result = recorder.run(
            forward,
            recorder.read("self", "self", module),
            *[recorder.argument(f"args[{i}]", x) for i, x in enumerate(args)],
            **{name: recorder.argument(f"kwargs[{name!r}]", x) for name, x in kwargs.items()},
        )
        if type(result) is not _Tensor:
            refuse("it does not return one tensor")
        recorder.graph.output(result._node)
        placeholders = enumerate(n for n in recorder.graph.nodes if n.op == "placeholder")
        unsaved = {i for i, node in placeholders if recipes.is_never_saved(node)}
        recipe = recipes.recipe_of(recorder.graph)
    except Refused as refusal:
        return Trace(recorder.test(()), None, str(refusal), recorder.sized)
    except Exception as error:  # the original `forward` will raise it too, or do what we cannot
        reason = f"tracing it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return Trace(recorder.test(()), None, reason, sized=True, failed=True)
    finally:  # the recorder is in a cycle, and would keep the arguments until a collection
        recorder.inputs.clear()
    test = recorder.test([recorder.sources[i] for i in recipe.inputs])
    function = recipes.function_for(recipe)
    arguments = {i for i in unsaved if recorder.sources[i].startswith(("args", "kwargs"))}
    copied = tuple(place for place, i in enumerate(recipe.inputs) if i in arguments)
    described = recipe.kind, recipe.ops, recipe.alone
    return Trace(test, function, None, recorder.sized, False, *described, copied)


class _Recorder(Reads):
    def __init__(self, trial: bool) -> None:
        super().__init__()
        self.trial, self.sized = trial, False
        self.graph, self.mode = fx.Graph(), private.FakeTensorMode()
        self.sources: list[str] = []  # of the placeholders
        self.inputs: list[tuple[Tensor, _Tensor]] = []

    def argument(self, source: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.tensor(source, "an argument", value, varies=True)
        return self.read(source, "an argument", value)

    def tensor(self, source: str, label: str, value: Tensor, varies: bool = False) -> Any:
        plain = self.constant(PLAIN)
        self.require(f"(type({source}) in {plain}) is {type(value) in PLAIN}")
        if type(value) not in PLAIN and not self.trial:
            refuse(f"{label} is a {type(value).__name__}")
        for other, (tensor, standin) in zip(self.sources, self.inputs, strict=True):
            self.require(f"({source} is {other}) is {value is tensor}")
            if value is tensor:
                return standin
        if not varies:
            for name in ("dtype", "device", "shape"):
                self.require(f"{source}.{name} == {self.constant(getattr(value, name))}")
            self.require(f"{source}.stride() == {value.stride()}")
        node = self.graph.placeholder(f"x{len(self.sources)}")
        with self.mode:
            device = "cpu" if self.trial else value.device
            node.meta["example_value"] = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
        self.sources.append(source)
        self.inputs.append((value, _Tensor(self, node, varies)))
        return self.inputs[-1][1]

    def op(self, function: Any) -> Callable[..., Any] | None:
        known = id(function) in _functions()
        return functools.partial(self.record, function) if known else None

    def isinstance(self, value: Any, classes: Any) -> bool:
        if type(value) is not _Tensor:
            return super().isinstance(value, classes)
        if len(answers := {issubclass(cls, real(classes)) for cls in PLAIN}) > 1:
            refuse("it asks whether a tensor is a parameter")
        return answers.pop()

    def record(self, target: Any, /, *args: Any, **kwargs: Any) -> _Tensor:
        """`target` is a function, or the name of a method."""
        read: list[_Tensor] = []

        def unwrap(value: Any) -> Any:
            if type(value) is _Tensor:
                read.append(value)
                return value._node
            if type(value) in (tuple, list, torch.Size):
                return tuple(map(unwrap, value))
            return value if real(value) is value else refuse("it gives an object to a torch op")

        args, kwargs = unwrap(args), {name: unwrap(value) for name, value in kwargs.items()}
        is_method = isinstance(target, str)
        kind = "call_method" if is_method else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        given, named = fx.node.map_arg((args, kwargs), example)
        with self.mode, _quiet():
            value = (getattr(Tensor, target) if is_method else target)(*given, **named)
        if not isinstance(value, Tensor):
            refuse(f"its {node.name} gives no tensor")
        node.meta["example_value"] = value
        varies = any(x._varies for x in read)
        self.sized |= varies and recipes.depends_on_sizes(node)
        for x in read:  # as after a cast that changes nothing, or an op in place
            if example(x._node) is value:
                x._node = node
                return x
        return _Tensor(self, node, varies)


@refusing("lt", "le", "gt", "ge", "matmul", "rmatmul")
class _Tensor:
    """Stands in for a tensor. `varies` says whether its sizes follow those of the arguments."""

    _recorder: _Recorder
    _node: fx.Node
    _varies: bool

    def __init__(self, recorder: _Recorder, node: fx.Node, varies: bool) -> None:
        vars(self).update(_recorder=recorder, _node=node, _varies=varies)

    def _describe(self) -> str:
        return "a tensor"

    def __getattr__(self, name: str) -> Any:
        if name in _KINDS or name in _SIZES:
            self._recorder.sized |= self._varies and name in _SIZES
            return getattr(example(self._node), name)
        if name.removesuffix("_") not in recipes.OPS:
            refuse(f"it uses a tensor's {name}")
        return functools.partial(self._recorder.record, name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_node":
            refuse(f"it assigns to a tensor's {name}")
        vars(self)[name] = value

    def __getitem__(self, index: Any) -> _Tensor:
        return self._recorder.record(operator.getitem, self, index)

    def __neg__(self) -> _Tensor:
        return self._recorder.record(operator.neg, self)


def _operator(name: str, step: int = 1) -> Callable[..., _Tensor]:
    return lambda x, other: x._recorder.record(getattr(operator, name), *(x, other)[::step])


for _name in _OPERATORS:
    setattr(_Tensor, f"__{_name}__", _operator(_name))
    setattr(_Tensor, f"__r{_name}__", _operator(_name, -1))
    setattr(_Tensor, f"__i{_name}__", _operator(f"i{_name}"))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log each error that they raise, as for a trial input that does not fit."""
    logger, drop = logging.getLogger(private.FakeTensorMode.__module__), lambda record: False
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)


@functools.cache
def _functions() -> dict[int, object]:
    """torch's functions for the ops that a recipe may have. One that was patched is not torch's."""
    found = (vars(home).get(name) for home in (torch, F, torch.linalg) for name in recipes.OPS)
    return {
        id(function): function
        for function in found
        if callable(function) and str(function.__module__).partition(".")[0] == "torch"
    }
