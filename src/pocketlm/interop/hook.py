"""Tell Transformers about our model type whenever it is loaded, without loading it ourselves."""

import importlib
import importlib.util
import sys
from typing import Any

_REGISTRY = "transformers.models.auto.configuration_auto"


def _register() -> None:
    importlib.import_module(".hf_config", __package__)


class _Finder:
    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> Any:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_register(module: Any) -> None:
            run(module)
            _register()

        spec.loader.exec_module = run_and_register
        return spec


def install() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())
