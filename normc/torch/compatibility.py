"""What keeps torch's own tools right about the drop-in modules.

Those tools take any subclass of a norm for the plain norm, and would drop its `activation`.
Nothing of torch's is changed until a module exists that needs it.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from normc.errors import BadValue

# These build another module from a norm's attributes, and have no place for an activation.
_REBUILDERS = ("torch.nn.utils.fusion", "torch.utils.mkldnn", "torch.ao.nn.")


class FusedActivation(nn.Module):
    """The child that marks a layer norm or a batch norm with an activation. It is never called.

    `TransformerEncoderLayer` calls its norms, instead of reading their weights, if any module in it
    has a hook. Here the hook costs nothing. `torch.nn.SyncBatchNorm.convert_sync_batchnorm` moves
    a norm's children to the one that it builds, which so learns of the activation.
    """

    def __init__(self, name: str | None) -> None:
        super().__init__()
        self.name = name  # None for an activation that is a module, and so a child itself
        self.register_forward_pre_hook(_do_nothing)

    def forward(self, x: Tensor) -> Tensor:
        """TorchScript compiles a hook only beside a `forward`."""
        return x


def _do_nothing(module: Any, args: tuple[Tensor]) -> None:
    """A function with a name, so that a model pickles."""


def guarded(name: str) -> Any:
    """A norm's attribute that those tools may not read while it has an activation.

    They ask a norm for nothing but its attributes, so only a read can stop them. It must be of one
    that each of them needs, and is best of one that `forward` does not, since it takes time.
    """

    def read(norm: Any) -> Any:
        if name not in norm.__dict__:  # the original of a registered class may have none
            raise AttributeError(name)
        if is_dynamo_compiling():  # torch 2.11 takes `__dict__[name]` for this property again
            return getattr(norm, f"_{name}")
        if norm._fused() is not None:
            reader = sys._getframe(1)
            home = reader.f_globals.get("__name__", "")
            if home.startswith(_REBUILDERS):
                raise BadValue(
                    f"{home}.{reader.f_code.co_name}: got a {type(norm).__name__} with "
                    f"activation={norm._fused()!r}, which it would drop; expected a norm with "
                    "none: make the activation a module of its own"
                )
        return norm.__dict__[name]

    def write(norm: Any, value: Any) -> None:
        norm.__dict__[name] = norm.__dict__[f"_{name}"] = value

    return property(read, write)


def adopt_guarded(norm: nn.Module) -> None:
    """Take over the guarded attributes of a norm that was unpickled or has changed its class."""
    for name in ("eps", "affine", "elementwise_affine"):
        if name in vars(norm) and isinstance(getattr(type(norm), name, None), property):
            vars(norm)[f"_{name}"] = vars(norm)[name]


def refuse_scripted_fast_path(norm: nn.Module) -> None:
    """A scripted `TransformerEncoderLayer` sees no hooks, and would bypass `norm` in eval.

    A module has no link to its parent, but the calls that prepare a model for scripting have one.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("torch.jit."):
            layers = [
                x for x in frame.f_locals.values() if isinstance(x, nn.TransformerEncoderLayer)
            ]
            if any(norm is layer.norm1 or norm is layer.norm2 for layer in layers):
                raise BadValue(
                    "torch.jit.script: got a TransformerEncoderLayer whose norm has an activation, "
                    "which its fast path would drop; use torch.export or torch.compile"
                )


def is_leaf(norm: nn.Module, cls: type[nn.Module], input: fx.Proxy) -> bool:
    """Whether `torch.fx` can keep this call of `cls.forward` whole, as it does for torch's norms.

    The traced model then still follows `train()` and `eval()`, and runs normc's kernels.
    """
    root = getattr(input.tracer, "root", None)
    inside = root is not None and root is not norm and any(m is norm for m in root.modules())
    return inside and type(norm).forward is cls.forward and "forward" not in vars(norm)


def record_call(norm: nn.Module, input: Any, mask: Any) -> Any:
    tracer, keywords = input.tracer, {} if mask is None else {"mask": mask}
    path = tracer.path_of_module(norm)
    if norm._forward_hooks or norm._forward_pre_hooks:  # the tracer is recording what they do
        module = tracer.create_proxy("get_attr", path, (), {})
        return tracer.create_proxy("call_method", "forward", (module, input), keywords)
    return tracer.create_proxy("call_module", path, (input,), keywords)


def extend_fusers(ours: Mapping[Any, type], as_torchs: Callable[[nn.Module], nn.Module]) -> None:
    """Let `torch.ao`'s `fuse_modules` take `ours[cls]` wherever it takes `cls`."""
    home = sys.modules.get("torch.ao.quantization.fuser_method_mappings")
    table = getattr(home, "_DEFAULT_OP_LIST_TO_FUSER_METHOD", {})

    def fuse(method: Callable[..., nn.Module], is_qat: bool, *parts: nn.Module) -> nn.Module:
        return method(is_qat, *map(as_torchs, parts))

    for classes, method in list(table.items()):
        table.setdefault(tuple(ours.get(c, c) for c in classes), functools.partial(fuse, method))


@functools.cache
def allow_on_cpu(ours: type[nn.Module]) -> None:
    """Exempt `ours` when `DistributedDataParallel` refuses each `SyncBatchNorm` on a CPU."""
    check = DistributedDataParallel._passing_sync_batchnorm_handle

    @functools.wraps(check)
    def check_others(self: Any, module: nn.Module) -> None:
        norms = [m for m in module.modules() if isinstance(m, nn.SyncBatchNorm)]
        check(self, nn.ModuleList(m for m in norms if not isinstance(m, ours)))

    DistributedDataParallel._passing_sync_batchnorm_handle = check_others  # type: ignore[method-assign]
