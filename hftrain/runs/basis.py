"""What an evaluation's scores rest on. When that changes, earlier scores must not compete with later ones."""

import hashlib
from typing import Any

import datasets
from datasets.fingerprint import Hasher
from transformers import Trainer
from transformers.trainer_utils import has_length

from hftrain.config.schema import Config
from hftrain.runs import checksums
from hftrain.runs.best import changes_scores
from hftrain.runs.resume import Start
from hftrain.traits import traits_of


def watched_metric(args: Any) -> str:
    return f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"


def basis_of_scores(trainer: Trainer, config: Config, eval_fingerprint: str | None) -> str:
    """Covers what may change between two starts without accept_changes."""
    args, evaluation, metric = trainer.args, config.evaluation, watched_metric(trainer.args)
    held_out = eval_fingerprint or [_content(part) for part in _parts(trainer)]
    basis = [held_out, metric, bool(args.greater_is_better), config.args.get("num_generations_eval")]
    if (name := metric.removeprefix("eval_")) in evaluation.names:
        function = evaluation.functions.get(name)
        basis += [evaluation.max_examples, evaluation.max_new_tokens, function and function.model_dump()]
    if traits_of(type(trainer)).loss_depends_on_batch:
        basis += [args.per_device_eval_batch_size]
    return checksums.of_value(basis)


def scores_continue(start: Start, trainer: Trainer, basis: str, settings: dict[str, Any]) -> bool:
    """Whether this start's scores can be compared with those before its checkpoint."""
    manifest = start.manifest
    if "settings" not in manifest:  # A new run, or a plain Trainer's, whose evaluation is unknown.
        return False
    if start.held_out == "changed" or (start.settings_changed and changes_scores(manifest["settings"], settings)):
        return False
    if "basis" in manifest:
        return manifest["basis"] == basis
    best, sample = manifest.get("best"), _format_1_basis(trainer)
    return not best or (best["metric"], best.get("basis", sample)) == (watched_metric(trainer.args), sample)


def _parts(trainer: Trainer) -> list[Any]:
    return list(trainer.eval_dataset.values()) if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]


def _content(part: Any) -> Any:
    """The items of other kinds of dataset may be costly or random, so only their number counts."""
    if isinstance(part, datasets.Dataset):
        return [checksums.of_value(batch.to_pydict()) for batch in part.with_format("arrow").iter(1000)]
    if isinstance(part, list | tuple):
        return Hasher.hash(part)
    return len(part) if has_length(part) else None


def _format_1_basis(trainer: Trainer) -> str:
    """Format 1 knew the held-out data only by its size and a sample."""
    samples = [
        (len(part), part.data.slice(0, 32).to_pydict().get("input_ids"))
        for part in _parts(trainer)
        if isinstance(part, datasets.Dataset)
    ]
    return hashlib.sha256(repr([trainer.args.greater_is_better, samples]).encode()).hexdigest()[:16]
