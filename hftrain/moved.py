"""Public modules whose code has moved. Configs and stored runs name them, so their first paths work for ever."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "hftrain.data.records": "hftrain.records",
    "hftrain.data.sft": "hftrain.methods.sft",
    "hftrain.methods.answers": "hftrain.data.answers",
    "hftrain.methods.ema": "hftrain.models.ema",
    "hftrain.methods.padding": "hftrain.data.padding",
    "hftrain.methods.rewards": "hftrain.evaluation.rewards",
    "hftrain.methods.rlt_explain": "hftrain.methods.rlt.explain",
    "hftrain.methods.rlt_layout": "hftrain.methods.rlt.layout",
}


class MovedModules(MetaPathFinder, Loader):
    """For `sys.meta_path`. Importing an old path gives the very module that is at the new one."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
