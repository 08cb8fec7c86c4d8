"""Drop-in modules, and `convert`. Each is torch's own class with another `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normc.errors import BadType, BadValue
from normc.torch import functional, synchronized
from normc.torch.functional import Activation

Model = TypeVar("Model", bound=nn.Module)
Class = TypeVar("Class", bound=type[nn.Module])

_REPLACEMENTS: dict[type, type[nn.Module]] = {}


def register(original: type[nn.Module]) -> Callable[[Class], Class]:
    """Decorate the class that `convert` gives to modules of exactly the type `original`.

    Its `__init__` is not run: it works on the original's attributes, as a subclass would.
    """

    def decorate(replacement: Class) -> Class:
        for name, cls in (("original", original), ("replacement", replacement)):
            if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
                raise BadType(f"{name}: got {cls!r}, expected a subclass of torch.nn.Module")
        _REPLACEMENTS[original] = replacement
        return replacement

    return decorate


def convert(model: Model) -> Model:
    """Make torch's norm modules in `model`, and registered ones, normc's. Returns `model`.

    Subclasses are left alone, since they may compute something else. A module changes its class
    and stays the same object, so its parameters, hooks and every reference to it still hold.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"model: got {type(model).__name__}, expected a torch.nn.Module")
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            _become(module, _REPLACEMENTS[type(module)])
    return model


def _become(module: nn.Module, cls: type[nn.Module]) -> None:
    module.__class__ = cls
    if issubclass(cls, _Activated) and not hasattr(module, "activation"):
        vars(module)["activation"] = None


class _Activated(nn.Module):
    """Takes torch's arguments, and `activation`: a name such as "silu", or a torch.nn module."""

    def __init__(self, *args: Any, activation: Activation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        functional.parse_activation(activation)
        self.activation = activation

    def extra_repr(self) -> str:
        named = isinstance(self.activation, str)
        return super().extra_repr() + (f", activation={self.activation!r}" if named else "")


@register(nn.LayerNorm)
class LayerNorm(_Activated, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with an optional `activation`."""

    def forward(self, input: Tensor) -> Tensor:
        given = (input, self.normalized_shape, self.weight, self.bias, self.eps)
        return functional.layer_norm(*given, activation=self.activation)


@register(nn.RMSNorm)
class RMSNorm(_Activated, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with an optional `activation`."""

    def forward(self, x: Tensor) -> Tensor:
        given = (x, self.normalized_shape, self.weight, self.eps)
        return functional.rms_norm(*given, activation=self.activation)


@register(nn.GroupNorm)
class GroupNorm(_Activated, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with an optional `activation`."""

    def forward(self, input: Tensor) -> Tensor:
        given = (input, self.num_groups, self.weight, self.bias, self.eps)
        return functional.group_norm(*given, activation=self.activation)


class _Instance(_Activated, _InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        own = self.training or not self.track_running_stats
        given = (input, self.running_mean, self.running_var, self.weight, self.bias, own)
        momentum = self.momentum or 0.0
        return functional.instance_norm(*given, momentum, self.eps, activation=self.activation)


class _Batch(_Activated, _BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum: Any = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # as a tensor, so that nothing waits for the GPU
                wide = torch.promote_types(input.dtype, torch.float32)
                momentum = self.num_batches_tracked.to(wide).reciprocal()
        tracked = self.track_running_stats or not self.training
        state = (self.running_mean, self.running_var) if tracked else (None, None)
        return self._normalize(input, state, momentum)

    def _normalize(self, input: Tensor, state: tuple[Any, Any], momentum: Any) -> Tensor:
        given = (input, *state, self.weight, self.bias, self.training or state[0] is None)
        return functional.batch_norm(*given, momentum, self.eps, activation=self.activation)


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


# No subclass of torch's, which DistributedDataParallel refuses on a CPU.
@register(nn.SyncBatchNorm)
class SyncBatchNorm(_Batch):
    """`torch.nn.SyncBatchNorm`, with an optional `activation`. A process's batch may be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, *args, **kwargs)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: Model, process_group: Any = None) -> Model:
        """Make the batch norms in `module`, torch's and normc's, synchronized. Returns `module`."""
        kinds = {t for pair in _REPLACEMENTS.items() if issubclass(pair[1], _Batch) for t in pair}
        for child in module.modules():
            if type(child) in kinds:
                _become(child, cls)
                child.process_group = process_group
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise BadValue(
                f"input: got the shape {tuple(input.shape)}, expected a batch and then "
                f"{self.num_features} channels"
            )

    def _normalize(self, input: Tensor, state: tuple[Any, Any], momentum: Any) -> Tensor:
        group = self.process_group
        joined = self.training and distributed.is_available() and distributed.is_initialized()
        if not joined or distributed.get_world_size(group) == 1:
            return super()._normalize(input, state, momentum)
        given = (input, self.weight, self.bias, *state, momentum, self.eps, group)
        return synchronized.BatchNorm.apply(*given, *functional.parse_activation(self.activation))
