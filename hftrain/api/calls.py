"""The work behind the functions of `hftrain`, which has their signatures and docs."""

import os
from typing import Any

from hftrain.api.given_settings import as_overrides
from hftrain.api.inspect_result import InspectResult
from hftrain.api.isolation import borrowed_libraries, isolated
from hftrain.config.compose import load_config
from hftrain.errors import UserError
from hftrain.evaluation.comparison import evaluate_saved
from hftrain.inspection import Inspection
from hftrain.result import RunResult
from hftrain.runs.stop import stop_signals
from hftrain.saved import SavedModel
from hftrain.start import start


@isolated
def train(overrides: Any, **given: Any) -> RunResult:
    config = load_config(as_overrides(overrides, **given))
    with stop_signals(), borrowed_libraries():
        return start(config)


@isolated
def evaluate(model: Any, overrides: Any, base: bool, **given: Any) -> dict[str, Any]:
    name, words = _model_name(model), as_overrides(overrides, **given)
    with borrowed_libraries():
        return evaluate_saved(SavedModel.find(name, words), base)


@isolated
def inspect(overrides: Any, examples: int, **given: Any) -> InspectResult:
    config = load_config(as_overrides(overrides, **given))
    with borrowed_libraries():
        return InspectResult(Inspection.of(config), max(examples, 0))


def _model_name(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise UserError(
            f"model must be a run, a checkpoint, a model folder or a Hub id, such as result.output_dir, not "
            f"{type(model).__name__}."
        )
    return str(os.fspath(model))
