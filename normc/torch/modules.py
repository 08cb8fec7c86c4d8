"""Drop-in modules. Each is torch's own class with another `forward`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrize

from normc.errors import BadShape, BadType, BadValue
from normc.torch import compatibility, functional, scripting
from normc.torch.functional import Activation
from normc.torch.modes import PLAIN, is_distributed

Model = TypeVar("Model", bound=nn.Module)
Class = TypeVar("Class", bound=type[nn.Module])

REPLACEMENTS: dict[type, type[nn.Module]] = {}
ORIGINAL = "_normc_original"  # in a class that `convert` has made, the class that it was made for


def register(original: type[nn.Module]) -> Callable[[Class], Class]:
    """Decorate the class that `convert` gives to modules of exactly the type `original`.

    Its `__init__` is not run: it works on the original's attributes, as a subclass would.
    """

    def decorate(replacement: Class) -> Class:
        for name, cls in (("original", original), ("replacement", replacement)):
            if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
                raise BadType(f"{name}: got {cls!r}, expected a subclass of torch.nn.Module")
        REPLACEMENTS[original] = replacement
        return replacement

    return decorate


def replace(module: nn.Module) -> None:
    """Give a module the class that is registered for its own."""
    original, replacement = type(module), REPLACEMENTS[type(module)]
    # A registered class may name an activation, or work on the one that its original has.
    inherits = not original.__module__.startswith("torch.") and hasattr(module, "activation")
    become(module, replacement, fuses=inherits or hasattr(replacement, "activation"))


def become(module: nn.Module, cls: type[nn.Module], *, fuses: bool) -> None:
    """Change the class. `fuses` says whether the module is to apply its `activation` attribute."""
    was_ours = isinstance(module, _Activated)
    module.__class__ = cls
    if isinstance(module, _Activated):
        if not was_ours:
            module._fuses = fuses
        module._mark()


def is_ours(cls: type) -> bool:
    return issubclass(cls, _Activated) or hasattr(cls, ORIGINAL) or cls in REPLACEMENTS.values()


def names_in_use(module: nn.Module, drop_in: type) -> list[str]:
    """The attributes that `drop_in` adds to torch's class, and that `module` has already."""
    stock = next(cls for cls, ours in REPLACEMENTS.items() if ours is drop_in)
    added = {*dir(drop_in), "_eps", "_affine", "_elementwise_affine"} - {*dir(stock)}
    guarded = {name for name in added if not name.startswith("_")}
    own = {name for name in added - guarded if not name.startswith("__")}
    return sorted({*dir(module)} & own | {*dir(type(module))} & guarded)


def original_class(module: nn.Module, name: str) -> type[nn.Module]:
    """The class that it would have without normc."""
    cls = parametrize.type_before_parametrizations(module)
    originals = [original for original, ours in REPLACEMENTS.items() if ours is cls]
    if len(originals) > 1:  # a class may be registered for several, and subclass one of them
        originals = [original for original in originals if issubclass(cls, original)]
    original = vars(cls).get(ORIGINAL) or next(iter(originals), None)
    if original and isinstance(module, _Activated) and module._fused() is not None:
        raise BadValue(
            f"{name or 'module'}: got a {cls.__name__} with activation={module._fused()!r}, which "
            "torch's class would drop; expected a norm with none: make the activation a module of "
            "its own"
        )
    return with_parametrizations(module, original) if original else type(module)


def restore(module: nn.Module, cls: type[nn.Module]) -> None:
    """Undo `become`."""
    if isinstance(module, _Activated) and not issubclass(cls, _Activated):
        for name in ("_fuses", "_eps", "_affine", "_elementwise_affine"):
            vars(module).pop(name, None)
    if cls is not type(module):
        module.__class__ = cls


class _Activated(nn.Module):
    """Takes torch's arguments, and `activation`: a name such as "silu", or a torch.nn module."""

    _fuses = True  # False in a converted module, where an `activation` is someone else's to apply
    __jit_unused_properties__ = (  # type: ignore[assignment]
        "eps", "affine", "elementwise_affine", "_activation_op", "_activation_slope",
    )  # fmt: skip

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = getattr(cls, "__constants__", ())
        names = dict.fromkeys((*known, "_activation_op", "_activation_slope"))
        cls.__constants__ = [*names]  # type: ignore[attr-defined]

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        functional.parse_activation(activation)
        self.activation = activation

    def __setattr__(self, name: str, value: Any) -> None:
        # torch.ao finds a norm by its exact class, and has no quantized RMS norm.
        if name == "qconfig" and value is not None and not isinstance(self, nn.RMSNorm):
            restore(self, original_class(self, "qconfig"))
        nn.Module.__setattr__(self, name, value)
        if name == "activation":
            self._mark()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    @property
    def _activation_op(self) -> str:
        """For TorchScript, which reads this and the slope as constants."""
        return functional.parse_activation(self._fused())[0] or ""

    @property
    def _activation_slope(self) -> float:
        return functional.parse_activation(self._fused())[1] or 0.0

    def _scripted(self, y: Tensor) -> Tensor:
        return scripting.activate(y, self._activation_op, self._activation_slope)

    def extra_repr(self) -> str:
        named = isinstance(self._fused(), str)
        return super().extra_repr() + (f", activation={self.activation!r}" if named else "")

    def _fused(self) -> Activation:
        """The activation that it applies. There is none yet while torch's `__init__` runs."""
        return getattr(self, "activation", None) if self._fuses else None

    def _mark(self) -> None:
        """Prepare torch's tools for this module, however it came by its class and activation."""
        compatibility.adopt_guarded(self)
        activation = self._fused()
        if activation is None:
            self._modules.pop("_fused_activation", None)
        elif isinstance(self, nn.LayerNorm | _BatchNorm):
            name = activation if isinstance(activation, str) else None
            self._modules["_fused_activation"] = compatibility.FusedActivation(name)
            if isinstance(self, _BatchNorm):
                _follow_torchs_conversion()
        if isinstance(self, _BatchNorm):
            _extend_fusers()
        if isinstance(self, SyncBatchNorm):
            compatibility.allow_on_cpu(SyncBatchNorm)


@register(nn.LayerNorm)
class LayerNorm(_Activated, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with an optional `activation`."""

    elementwise_affine = compatibility.guarded("elementwise_affine")
    _torch_forward = scripting.renamed(nn.LayerNorm.forward, "_torch_forward")

    def __prepare_scriptable__(self) -> nn.Module:
        if self._fused() is not None:
            compatibility.refuse_scripted_fast_path(self)
        return self

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_scripting():
            scripting.refuse_mask(mask)
            return self._scripted(self._torch_forward(input))
        if isinstance(input, Proxy) and compatibility.is_leaf(self, LayerNorm, input):
            return compatibility.record_call(self, input, mask)
        return functional.layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps,
            activation=self._fused(), mask=mask,
        )  # fmt: skip


@register(nn.RMSNorm)
class RMSNorm(_Activated, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with an optional `activation`."""

    _torch_forward = scripting.renamed(nn.RMSNorm.forward, "_torch_forward")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_scripting():
            scripting.refuse_mask(mask)
            return self._scripted(self._torch_forward(x))
        if isinstance(x, Proxy) and compatibility.is_leaf(self, RMSNorm, x):
            return compatibility.record_call(self, x, mask)
        return functional.rms_norm(
            x, self.normalized_shape, self.weight, self.eps,
            activation=self._fused(), mask=mask,
        )  # fmt: skip


@register(nn.GroupNorm)
class GroupNorm(_Activated, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with an optional `activation`."""

    affine = compatibility.guarded("affine")
    _torch_forward = scripting.renamed(nn.GroupNorm.forward, "_torch_forward")

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_scripting():
            scripting.refuse_mask(mask)
            return self._scripted(self._torch_forward(input))
        if isinstance(input, Proxy) and compatibility.is_leaf(self, GroupNorm, input):
            return compatibility.record_call(self, input, mask)
        return functional.group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps,
            activation=self._fused(), mask=mask,
        )  # fmt: skip


class _Instance(_Activated, _InstanceNorm):
    affine = compatibility.guarded("affine")
    _torch_forward = scripting.renamed(_InstanceNorm.forward, "_torch_forward")
    _torch_apply = scripting.renamed(_InstanceNorm._apply_instance_norm, "_torch_apply")

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_scripting():
            scripting.refuse_mask(mask)
            return self._torch_forward(input)
        if isinstance(input, Proxy) and compatibility.is_leaf(self, _Instance, input):
            return compatibility.record_call(self, input, mask)
        if mask is None:
            return _InstanceNorm.forward(self, input)
        self._check_input_dim(input)
        if input.ndim == self._get_no_batch_dim():
            return self._normalize(input.unsqueeze(0), mask).squeeze(0)
        return self._normalize(input, mask)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        if is_scripting():
            return self._scripted(self._torch_apply(input))
        return self._normalize(input, None)

    def _normalize(self, input: Tensor, mask: Tensor | None) -> Tensor:
        own = self.training or not self.track_running_stats
        given = (input, self.running_mean, self.running_var, self.weight, self.bias, own)
        rest = (self.momentum or 0.0, self.eps)
        return functional.instance_norm(*given, *rest, activation=self._fused(), mask=mask)


class _Batch(_Activated, _BatchNorm):
    eps = compatibility.guarded("eps")
    _torch_forward = scripting.renamed(_BatchNorm.forward, "_torch_forward")

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_scripting():
            scripting.refuse_mask(mask)
            return self._scripted(self._torch_forward(input))
        if isinstance(input, Proxy) and compatibility.is_leaf(self, _Batch, input):
            return compatibility.record_call(self, input, mask)
        self._check_input_dim(input)
        momentum: Any = self.momentum or 0.0
        count = self.num_batches_tracked if self.training and self.track_running_stats else None
        if count is not None:
            count.add_(1)
            if self.momentum is None:  # as a tensor, so that nothing waits for the GPU
                wide = torch.promote_types(input.dtype, torch.float32)
                momentum = count.to(wide).reciprocal()
        tracked = self.track_running_stats or not self.training
        state = (self.running_mean, self.running_var) if tracked else (None, None)
        own = self.training or state[0] is None
        given = (input, *state, self.weight, self.bias, own, momentum, self.eps)
        return self._normalize(given, mask)

    def _normalize(self, given: tuple[Any, ...], mask: Tensor | None) -> Tensor:
        return functional.batch_norm(*given, activation=self._fused(), mask=mask)


@register(nn.InstanceNorm1d)
class InstanceNorm1d(_Instance, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with an optional `activation`."""


@register(nn.InstanceNorm2d)
class InstanceNorm2d(_Instance, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with an optional `activation`."""


@register(nn.InstanceNorm3d)
class InstanceNorm3d(_Instance, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with an optional `activation`."""


@register(nn.BatchNorm1d)
class BatchNorm1d(_Batch, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with an optional `activation`."""


@register(nn.BatchNorm2d)
class BatchNorm2d(_Batch, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an optional `activation`."""


@register(nn.BatchNorm3d)
class BatchNorm3d(_Batch, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with an optional `activation`."""


@register(nn.SyncBatchNorm)
class SyncBatchNorm(_Batch, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`, with an optional `activation`. A process's batch may be empty."""

    def __prepare_scriptable__(self) -> nn.Module:
        raise BadType(
            "torch.jit.script: got a SyncBatchNorm, which TorchScript cannot compile, whether "
            "torch's or normc's; use torch.jit.trace, torch.export or torch.compile"
        )

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """Make every batch norm in `module` synchronized, in place. Returns `module`.

        A subclass keeps its own methods. If any norm cannot be synchronized, none is changed.
        """
        norms = [
            (child, _synchronized_class(name or "module", child, cls))
            for name, child in module.named_modules()
            if isinstance(child, _BatchNorm)
            or issubclass(REPLACEMENTS.get(type(child), object), _Batch)
        ]
        for norm, synchronized_class in norms:
            if type(norm) in REPLACEMENTS:
                replace(norm)
            become(norm, synchronized_class, fuses=False)
            norm.process_group = process_group
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        sized = self.affine or self.track_running_stats
        if input.ndim < 2 or (sized and input.shape[1] != self.num_features):
            raise BadShape(
                f"input: got the shape {tuple(input.shape)}, expected a batch and then "
                f"{self.num_features} channels"
            )

    def _normalize(self, given: tuple[Any, ...], mask: Tensor | None) -> Tensor:
        x, group = given[0], self.process_group
        joined = self.training and distributed.is_available() and distributed.is_initialized()
        # A DTensor stands for the whole batch already.
        if not joined or distributed.get_world_size(group) == 1 or is_distributed(x):
            return super()._normalize(given, mask)
        group = distributed.group.WORLD if group is None else group
        y = functional.batch_norm(*given, activation=self._fused(), mask=mask, process_group=group)
        return y if type(x) in PLAIN else y.as_subclass(type(x))


def _synchronized_class(name: str, norm: nn.Module, sync: Any) -> type[nn.Module]:
    """The class that computes what `norm` does, but with the statistics of all processes."""
    cls: Any = parametrize.type_before_parametrizations(norm)
    cls = REPLACEMENTS.get(cls, vars(cls).get(ORIGINAL, cls))
    if isinstance(norm, LazyModuleMixin):  # its first call would change its class again
        raise BadValue(f"{name}: got a lazy batch norm, expected one that has been called once")
    if not issubclass(cls, sync) and ("forward" in vars(norm) or not _forwards_to_super(cls)):
        raise BadValue(
            f"{name}: got a {cls.__name__} with a forward of its own that does not call "
            "super().forward, and so cannot be synchronized; convert the other modules one by one"
        )
    if cls in (BatchNorm1d, BatchNorm2d, BatchNorm3d) or issubclass(sync, cls):
        cls = sync
    elif not issubclass(cls, sync):
        cls = _synchronized_subclass(cls, sync)
    return with_parametrizations(norm, cls)


def with_parametrizations(norm: nn.Module, cls: type[nn.Module]) -> type[nn.Module]:
    """`cls`, with those of `norm`. torch keeps them in a class that only `norm` has."""
    if parametrize.is_parametrized(norm):
        return type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(norm))))
    return cls


def _forwards_to_super(cls: type) -> bool:
    """Whether each `forward` that overrides a batch norm's own can reach it."""
    stock = (_Batch, _BatchNorm, nn.SyncBatchNorm, nn.Module)
    overrides = [vars(c)["forward"] for c in cls.__mro__ if c not in stock and "forward" in vars(c)]
    return all({"super", "forward"} <= {*inspect.unwrap(f).__code__.co_names} for f in overrides)


@functools.cache
def _synchronized_subclass(cls: Any, sync: Any) -> type[nn.Module]:
    """`cls`, with `sync` where its `super()` leads."""

    def reduce(self: nn.Module) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return _new_synchronized, (cls, sync), self.__getstate__()

    return type(f"Sync{cls.__name__}", (cls, sync), {"__reduce__": reduce})


def _new_synchronized(cls: Any, sync: Any) -> nn.Module:
    return object.__new__(_synchronized_subclass(cls, sync))


@functools.cache
def _extend_fusers() -> None:
    def as_torchs(module: nn.Module) -> nn.Module:
        restore(module, original_class(module, "fuse_modules"))
        return module

    ours = {cls: REPLACEMENTS[cls] for cls in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)}
    compatibility.extend_fusers(ours, as_torchs)


@functools.cache
def _follow_torchs_conversion() -> None:
    register_module_module_registration_hook(_adopt_activation)


def _adopt_activation(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Give an activation back to the norm that torch's `convert_sync_batchnorm` has just built."""
    if isinstance(child, compatibility.FusedActivation) and type(parent) is nn.SyncBatchNorm:
        parent.__class__ = SyncBatchNorm
        compatibility.adopt_guarded(parent)
        compatibility.allow_on_cpu(SyncBatchNorm)
        if child.name:
            vars(parent)["activation"] = child.name
