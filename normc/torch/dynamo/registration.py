"""Make the backend's name known to Dynamo without importing Dynamo, installed or not."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def register_backend() -> None:
    if _REGISTRY in sys.modules:
        _add(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _OnImport())


def _add(registry: Any) -> None:
    from importlib.metadata import EntryPoint

    # The entry that Dynamo makes for an installed package. Its `register_backend` would refuse the
    # name as a duplicate when it is that entry which imports us.
    entry = EntryPoint("normc", "normc.torch:backend", "torch_dynamo_backends")
    # This runs inside the import of Dynamo, which must not fail for the sake of this backend.
    getattr(registry, "_BACKENDS", {}).setdefault("normc", entry)


class _OnImport:
    """An import hook that acts once, when Dynamo's registry has been loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            load(module)
            _add(module)

        spec.loader.exec_module = exec_module
        return spec
