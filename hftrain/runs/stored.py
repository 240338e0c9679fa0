"""What run.json and a checkpoint's manifest hold. Users keep these files, so a key is never renamed."""

from typing import Any, TypedDict


class Score(TypedDict):
    """One evaluation's value of the metric that picks the best checkpoint."""

    metric: str
    value: float
    checkpoint: str  # Its name in the run's folder, or a path if it belongs to the run of `resume_from`.
    greater_is_better: bool


class Choice(TypedDict):
    """An entry of `args` that hftrain chose."""

    value: Any
    why: str


class Manifest(TypedDict, total=False):
    """A checkpoint's complete.json. For one that a plain Trainer wrote, it has only `step`, `adopted` and the files."""

    step: int
    files: dict[str, int]  # The size of each.
    checksums: dict[str, str]  # Format 1 has none.
    adopted: bool  # A plain Trainer wrote the checkpoint, so it is never deleted.
    last: bool  # Training ended at this step.
    scheduled: bool  # `args.save_steps` or `args.save_strategy` asked for it.
    run_id: str
    settings: dict[str, Any]  # From `changes.settings_of`.
    defaults: int  # The number of the run's set in config/defaults.yaml.
    chosen: dict[str, Choice]
    length: dict[str, Any]  # `max_steps` and `num_train_epochs`, as configured.
    base_weights: str | None  # The folder of full weights that `resume_mode=weights` put under a new adapter.
    base_identity: str | None  # Shows whether those weights have changed.
    score: Score | None  # This step's, if it was evaluated.
    best: Score | None
    basis: str  # From `basis.basis_of_scores`. Format 1 has none.
    scores_since: int  # The last step before the evaluation changed, or 0 if it never has.
    unlogged_loss: dict[str, Any]  # The `sum` of the losses `since` the last logged step.
    unlogged: Any  # The sums of a Trainer that `KeepsRunningSums`.
    elapsed: float  # Seconds of training over all starts.
    log: dict[str, Any]  # The number of `rows` in metrics.jsonl so far, and their `checksum`.


class RunJson(TypedDict, total=False):
    """A run's run.json."""

    format_version: int
    run_id: str | None
    defaults: int
    chosen: dict[str, Choice]
    status: str | None  # running, interrupted, failed or finished.
    exit_code: int | None
    error: str | None
    updated: str
    starts: list[dict[str, Any]]  # The `step`, `time` and `world_size` of each start that trained.
    engine: str
    world_size: int
    versions: dict[str, str]
    git_commit: str | None
    git_dirty: bool
    data: dict[str, Any]  # The summary of the prepared data.
    step: int
    max_steps: int
    checkpoint_step: int  # Of the newest checkpoint that was saved whole.
    best: Score | None
    scores_since: int
    metrics: dict[str, float]
    trained: Manifest | None  # Once training has ended, the last manifest. It outlasts its checkpoint.
    final_checkpoint: str | None  # The one that final/ is exported from.
    final_checksums: dict[str, str] | None  # Of the weight files in final/.
    final_sizes: dict[str, int] | None
    earlier_exports: dict[str, "RunJson"]  # Those two keys for each final-STEP/.
    done: dict[str, str | None]  # The tasks after training that have succeeded, with their results.
