"""Registers with transformers without importing it, which takes seconds."""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

REGISTRY = "transformers.quantizers.auto"


def register_with_transformers() -> None:
    if REGISTRY in sys.modules:
        _register(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterRegistry())


def _register(registry: ModuleType) -> None:
    """The registry is imported midway through transformers, so it gets stand-ins that import the classes on use."""
    registry.AUTO_QUANTIZATION_CONFIG_MAPPING["hfquant"] = _Deferred("HfquantConfig")
    registry.AUTO_QUANTIZER_MAPPING["hfquant"] = _Deferred("HfquantQuantizer")


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(getattr(import_module("hfquant.integration"), self._name), attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(import_module("hfquant.integration"), self._name)(*args, **kwargs)


class _AfterRegistry(MetaPathFinder):
    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != REGISTRY or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == REGISTRY:
                _register(module)

        spec.loader.exec_module = execute_and_register
        return spec
