"""`convert`, which gives a model's norms normc's classes, and `revert`, which undoes that."""

from __future__ import annotations

import functools
import inspect
import re
import types
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import type_before_parametrizations

from normc.errors import BadType
from normc.torch import modules, reporting
from normc.torch.modules import REPLACEMENTS, Model
from normc.torch.recognition import candidates
from normc.torch.recognition.classes import recognized_forward
from normc.torch.reporting import Norm

_KINDS = {
    nn.LayerNorm: "layer_norm", nn.RMSNorm: "rms_norm", nn.GroupNorm: "group_norm",
    _InstanceNorm: "instance_norm", _BatchNorm: "batch_norm",
}  # fmt: skip
# A name never has a module taken. It only has one that is left listed in the report.
_NAMED = re.compile("[Nn]orm(?!al)|GRN")
_WRAPPED = "the instance has a `forward` of its own"
_STOCK = dict(REPLACEMENTS)  # torch's classes, before any of the user's is registered
_Verdict = tuple[str, tuple[str, ...], str | None]  # the kind, the ops, and why it is left


def convert(model: Model) -> Model:
    """Make the norms in `model` normc's, and list them in `report()`. Returns `model`.

    A module changes its class and stays the same object, so its parameters, hooks and every
    reference to it still hold.
    """
    _check(model)
    verdicts: dict[object, _Verdict] = {}
    for name, module in model.named_modules():
        if verdict := _convert(module, verdicts):
            reporting.record([Norm(name or type(module).__name__, *verdict, by="convert")])
    return model


def revert(model: Model) -> Model:
    """Give the norms in `model` their classes from before `convert`, or torch's. Returns `model`.

    If a norm has an activation, which torch's class would drop, nothing is changed.
    """
    _check(model)
    classes = [(m, modules.original_class(m, name)) for name, m in model.named_modules()]
    for module, cls in classes:
        modules.restore(module, cls)
    return model


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise BadType(f"model: got {type(model).__name__}, expected a torch.nn.Module")


def _convert(module: nn.Module, verdicts: dict[object, _Verdict]) -> _Verdict | None:
    """None for a module that is no norm, or is normc's already."""
    cls: Any = type_before_parametrizations(module)
    kind = next((kind for base, kind in _KINDS.items() if isinstance(module, base)), "norm")
    if type(module) in REPLACEMENTS:
        modules.replace(module)
        return (kind, (), _WRAPPED) if "forward" in vars(module) else (kind, (kind,), None)
    if modules.is_ours(cls):
        return None
    if kind == "norm" and not _may_be_norm(module):
        named = [m for m in module.modules() if _NAMED.search(type(m).__name__)]
        reason = "it has layers of its own" if _has_layers(module) else "it is of no known kind"
        return (kind, (), reason) if named == [module] else None
    if isinstance(module, LazyModuleMixin):
        return kind, (), "it is lazy: call the model once before `convert`"
    if "forward" in vars(module):
        return kind, (), _WRAPPED
    if (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return kind, (), "its class has its own way to be pickled"
    if drop_in := _drop_in_for(cls):
        if taken := modules.names_in_use(module, drop_in):
            return kind, (), f"it has an attribute {taken[0]}, as normc's class does"
        return _become(module, cls, (kind, (kind,), None))
    if cls is not type(module):
        return kind, (), "it is parametrized, and has a `forward` of its own"
    if (key := _settings(module)) not in verdicts:
        verdicts[key] = _try(module, kind)
    return verdicts[key] if verdicts[key][2] else _become(module, cls, verdicts[key])


def _become(module: nn.Module, cls: type, verdict: _Verdict) -> _Verdict:
    try:
        new = _STOCK.get(cls) or _subclass(cls)
    except Exception as error:  # its `__init_subclass__` or its metaclass may refuse
        return verdict[0], (), f"its class cannot have a subclass: {error}"
    modules.become(module, modules.with_parametrizations(module, new), fuses=False)
    return verdict


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _may_be_norm(module: nn.Module) -> bool:
    cls: type = type(module)
    return not _has_layers(module) and candidates.mentions_norm(cls)


def _drop_in_for(cls: type) -> type[nn.Module] | None:
    """normc's class for the class of torch's whose `forward` `cls` has kept."""
    forward = inspect.getattr_static(cls, "forward")
    stock: Any = next((base for base in cls.__mro__ if base in _STOCK), None)
    return _STOCK[stock] if stock and forward is stock.forward else None


def _settings(module: nn.Module) -> object:
    """Modules with the same are traced once. Each call is checked anyway."""
    plain = (bool, int, float, str, type(None))
    values = [x for x in vars(module).items() if type(x[1]) in plain]
    shapes = [p.shape for p in module.parameters()]
    return (*map(type, module.modules()), *values, *shapes)


def _try(module: nn.Module, kind: str) -> _Verdict:
    """Trace it with each trial input, until one fits."""
    forward = inspect.getattr_static(type(module), "forward")
    if type(forward) is not types.FunctionType:
        return kind, (), "its `forward` is no plain function"
    from normc.torch.recognition import recording

    failures = []
    for args in candidates.trial_calls(module):
        trace = recording.trace(forward, module, args, {}, trial=True)
        if trace.reason is None:
            return trace.kind, trace.ops, None
        if not trace.failed:
            return kind, (), trace.reason
        failures.append(trace.reason)
    return kind, (), f"no trial input fits it: {failures[0]}"


@functools.cache
def _subclass(cls: Any) -> type[nn.Module]:
    """The converted class. It has the name of `cls`, by which libraries tell their norms."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_converted, (cls,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__, modules.ORIGINAL: cls}
    if drop_in := _drop_in_for(cls):
        return type(cls)(cls.__name__, (cls, drop_in), members)
    return type(cls)(cls.__name__, (cls,), {**members, "forward": recognized_forward(cls)})


def new_converted(cls: Any) -> nn.Module:
    """An empty converted module. Pickles call this function by its name, so it must stay here."""
    return object.__new__(_subclass(cls))
