"""The class that `convert` gives to a norm that it has recognized.

Its `forward` traces the original's for each kind of call, and runs the original where it must.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normc.api.calls import keep
from normc.torch import private, reporting, small
from normc.torch.fallback import REFUSALS, normc_takes
from normc.torch.modes import PLAIN

if TYPE_CHECKING:
    from normc.torch.recognition.recording import Trace

MAX_TRACES = 32  # for one signature. More would mean state that changes in every call.
_is_autocast_enabled = torch.is_autocast_enabled


def recognized_forward(cls: type[nn.Module]) -> Callable[..., Any]:
    """A `forward` that has the signature, source and globals of that of `cls`.

    TorchScript reads those, and so compiles the original.
    """
    run, is_compiling = _Calls(cls).run, is_dynamo_compiling

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:  # it may read no global
        if is_compiling() or (result := run(self, args, kwargs)) is None:
            return cls.forward(self, *args, **kwargs)
        return result

    scope = cls.forward.__globals__
    moved = types.FunctionType(forward.__code__, scope, closure=forward.__closure__)
    return functools.update_wrapper(moved, cls.forward)


class _Calls:
    """The traces of one class, which all its instances share."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self.cls = cls
        self._exact: dict[object, tuple[Trace, ...]] = {}
        self._general: dict[object, tuple[Trace, ...]] = {}  # those that are right for any sizes
        self._reported: set[str] = set()

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result, or None if the original `forward` must give it."""
        given = (*args, *kwargs.values()) if kwargs else args
        tensors = [x for x in given if isinstance(x, Tensor)]
        if is_dynamo_compiling() or not tensors or not normc_takes(*tensors):
            return None
        if any(x.is_meta or (type(x) not in PLAIN and private.is_fake(x)) for x in tensors):
            return None  # there is no kernel to run, and the sizes may be symbols
        try:
            layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        except RuntimeError:  # a sparse tensor has no strides
            return None
        autocast = _autocast() if _is_autocast_enabled() or _is_autocast_enabled("cpu") else None
        # A patch may give the class another `forward`.
        form = (self.cls.forward, autocast, *map(type, given), *kwargs)
        for trace in self._exact.get((form, *layouts), ()):
            if (inputs := trace.test(module, args, kwargs)) is not None:
                break
        else:
            if not (found := self._find(module, args, kwargs, form, layouts)):
                return None
            trace, inputs = found, found.test(module, args, kwargs)
        if trace.function is None or inputs is None:
            return None
        if torch.is_grad_enabled() and any(map(Tensor.is_inference, inputs)):
            return None  # autograd cannot save them, and the original may save only copies
        x = tensors[0]
        if trace.alone and x.numel() <= small.limit_for(trace.kind, x, None, None):
            return None
        if trace.unsaved and torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            # The model may go on to overwrite these, as in `h += layer(norm(h))`.
            inputs = tuple(x.clone() if i in trace.unsaved else x for i, x in enumerate(inputs))
        try:
            return trace.function(*inputs)
        except REFUSALS as error:  # as for sizes that do not fit: torch will raise its own error
            self._report(str(error))
            return None

    def _find(
        self, module: nn.Module, args: Any, kwargs: Any, form: object, layouts: Sequence[Any]
    ) -> Trace | None:
        from normc.torch.recognition import recording

        exact, general = (form, *layouts), (form, *(_without_sizes(*x) for x in layouts))
        known, others = self._exact.get(exact, ()), self._general.get(general, ())
        trace = next((t for t in others if t.test(module, args, kwargs) is not None), None)
        if len(known) >= MAX_TRACES:
            self._report("what it reads keeps changing")
            return None
        if trace is None:
            trace = recording.trace(self.cls.forward, module, args, kwargs)
            if not trace.sized:
                keep(self._general, general, (trace, *others)[:MAX_TRACES])
            if trace.reason:
                self._report(trace.reason)
        keep(self._exact, exact, (trace, *known))
        return trace

    def _report(self, reason: str) -> None:
        if reason not in self._reported and len(self._reported) < MAX_TRACES:
            self._reported.add(reason)
            entry = reporting.Norm(self.cls.__name__, "norm", (), reason, by="call")
            reporting.record([entry])


def _autocast() -> tuple[Any, ...]:
    return tuple(_is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cuda", "cpu"))


def _without_sizes(shape: Sequence[int], strides: Sequence[int], *rest: Any) -> object:
    """All that decides the dtype and the memory order of an op's result."""
    ranks = sorted({0, *strides})
    return (*(min(size, 2) for size in shape), *map(ranks.index, strides), *rest)
