"""The *basis* of a score is all that it depends on but the weights. Only scores with the same basis compete."""

from fnmatch import fnmatchcase
from typing import Any

import datasets
from datasets.fingerprint import Hasher
from transformers import Trainer
from transformers.trainer_utils import has_length

from hftrain.config.evaluation import EvaluationConfig
from hftrain.runs import checksums
from hftrain.runs.format_1 import held_out
from hftrain.runs.quality import watched_metric
from hftrain.runs.resume import Start
from hftrain.traits import traits_of

# These change how the weights move, but not what a score of them means. The held-out data has a digest of its own.
_NO_EFFECT_ON_SCORES = (
    *("data*", "train_batch_size", "model.name", "model.revision", "peft.lora_dropout"),
    *("args.learning_rate", "args.lr_*", "args.warmup_*", "args.weight_decay", "args.adam_*", "args.optim*"),
    *("args.max_grad_norm", "args.neftune_*", "args.data*", "args.train_sampling_strategy"),
)


def basis_of_scores(
    trainer: Trainer, evaluation: EvaluationConfig, user_args: dict[str, Any], eval_fingerprint: str | None
) -> str:
    """A digest of the part that may change without accept_changes. `changes_scores` looks at the rest."""
    args, metric = trainer.args, watched_metric(trainer.args)
    data = eval_fingerprint or [_content(part) for part in _eval_sets(trainer)]
    basis = [data, metric, bool(args.greater_is_better), user_args.get("num_generations_eval")]
    if (name := metric.removeprefix("eval_")) in evaluation.names:
        function = evaluation.functions.get(name)
        basis += [evaluation.max_examples, evaluation.max_new_tokens, function and function.model_dump()]
    if traits_of(type(trainer)).loss_depends_on_batch:
        basis += [args.per_device_eval_batch_size]
    return checksums.of_value(basis)


def scores_continue(start: Start, trainer: Trainer, basis: str, settings: dict[str, Any]) -> bool:
    """Whether this start's scores compare with earlier ones. Every rank calls it, once the checkpoint is loaded."""
    manifest = start.manifest
    if "settings" not in manifest:  # A new run, or a plain Trainer's, whose evaluation is unknown.
        return False
    if start.settings_changed and changes_scores(manifest["settings"], settings):
        return False
    if "basis" not in manifest:
        return not held_out.has_changed(start, trainer, _eval_sets(trainer))
    return manifest["basis"] == basis


def changes_scores(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two runs' settings differ in something like a loss's beta, a reward or the seed of MLM's masks."""
    keys = (old.keys() & new.keys()) | {key for key in old | new if key.startswith(("args.", "trainer."))}
    return any(
        old.get(key) != new.get(key) and not any(fnmatchcase(key, pattern) for pattern in _NO_EFFECT_ON_SCORES)
        for key in keys
    )


def _eval_sets(trainer: Trainer) -> list[Any]:
    return list(trainer.eval_dataset.values()) if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]


def _content(part: Any) -> Any:
    """What identifies a user's own dataset."""
    if isinstance(part, datasets.Dataset):
        return [checksums.of_value(batch.to_pydict()) for batch in part.with_format("arrow").iter(1000)]
    if isinstance(part, list | tuple):
        return Hasher.hash(part)
    return len(part) if has_length(part) else None  # Its items may be costly or random.
