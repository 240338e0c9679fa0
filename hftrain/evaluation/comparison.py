"""Compare a saved model with its base: the checks that need no torch, and the result's place in its run."""

from typing import Any

from hftrain.config.data import DataConfig
from hftrain.console import is_main_process, log
from hftrain.data.sources import find_sources
from hftrain.devices.engine import is_sharded
from hftrain.errors import UserError
from hftrain.rows.purpose import Purpose, purpose_of
from hftrain.runs.evaluations import keep_evaluation
from hftrain.runs.quality import EVALUATION
from hftrain.saved import SavedModel


def evaluate_saved(saved: SavedModel, with_base: bool = True) -> dict[str, Any]:
    """The scores, samples and worst examples. For a finished run's result, they are also kept in its folder."""
    if is_sharded():
        raise UserError("hftrain evaluate runs on one process, or on several with accelerate_configs/ddp.yaml.")
    saved.base = saved.base if with_base else None
    saved.check_base()
    if "evaluation.max_examples" not in saved.overridden:  # The run's limit was for evaluating often.
        saved.config.evaluation.max_examples = None
    if not saved.config.dataset:
        _choose_held_out(saved.config.data, purpose_of(saved.config.method), is_named="data.eval" in saved.overridden)

    from hftrain.evaluation.scoring import score_with_base

    result = score_with_base(saved)
    if saved.run and saved.is_result and is_main_process():
        path = saved.run / EVALUATION
        try:
            keep_evaluation(saved.run, result)
        except OSError as error:
            log.warning("Cannot write %s: %s.", path, error.strerror)
        else:
            log.info("Wrote %s. To see its samples: hftrain report %s", path, saved.run)
    return result


def _choose_held_out(data: DataConfig, purpose: Purpose, is_named: bool) -> None:
    if is_named or not data.train:
        data.eval_fraction = 0.0
    if not (data.eval or data.eval_fraction):
        raise UserError("There is no held-out data to score. Name some, as in data.eval=test.jsonl.")
    find_sources(data, "eval", purpose)
    if data.eval and data.train and not _training_data_is_at_hand(data, purpose):
        data.train, data.streaming = None, False


def _training_data_is_at_hand(data: DataConfig, purpose: Purpose) -> bool:
    """It shows whether the held-out rows were trained on, but a run can be scored where it is absent."""
    try:
        return not data.streaming and bool(find_sources(data, "train", purpose))
    except UserError:
        log.info("The training data is not here, so the held-out rows are not checked against it.")
        return False
