"""After training: try a few replies, look over the rows, and keep what the verdict needs."""

import contextlib
from pathlib import Path
from typing import Any

from hftrain.build import Job
from hftrain.console import is_main_process
from hftrain.devices.engine import is_sharded
from hftrain.errors import UserError
from hftrain.evaluation.doubtful_rows import review_rows
from hftrain.evaluation.reply_metrics import ReplyMetrics
from hftrain.models.load import context_length
from hftrain.runs.folder import read_state
from hftrain.runs.review import Review, read_review, write_review

_REPLIES, _LONGEST_REPLY = 8, 512


def try_replies(job: Job, trainer: Any) -> Review:
    """Whether the model ends its answers. A run that has task metrics, or that samples, has seen that already."""
    config, data = job.config, job.data
    is_new = not (config.evaluation.names or hasattr(job.args, "num_generations"))
    is_possible = job.model.kind.generates and data.encoder and not (config.model.target or is_sharded())
    if not (config.auto_settings and data.eval and is_new and is_possible and is_main_process()):
        return {}
    with contextlib.suppress(UserError):  # Nobody asked for replies, and not every row makes a prompt.
        metrics = ReplyMetrics.of(config, data, _REPLIES)
        if metrics.questions and metrics.follows_references and metrics.max_new_tokens <= _LONGEST_REPLY:
            return Review(unfinished=metrics.unfinished(metrics.answer(trainer, alone=True)))
    return {}


def keep_review(job: Job, found: Review | None) -> None:
    """`found` is None if training ended in an earlier start, which may have been killed before it got here."""
    folder = Path(job.config.output_dir)
    step = read_state(folder)["step"]
    if found is not None or not read_review(folder, step):
        review = Review(step=step, usual_learning_rate=job.usual_rate, context=context_length(job.model_config)) | (
            found or {}
        )
        write_review(folder, review | review_rows(job.data, folder / f"checkpoint-{step}"))
