"""Score final/ with lm-evaluation-harness."""

import inspect
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hftrain.config.schema import ModelConfig
from hftrain.console import log
from hftrain.errors import UserError, did_you_mean, missing_extra
from hftrain.models.kinds import kind_of
from hftrain.result import RunResult
from hftrain.runs.folder import write_text


def check_options(options: dict[str, Any], key: str) -> None:
    """Refuse a misspelt task or option before training."""
    if not find_spec("lm_eval"):
        raise missing_extra(key, "harness")
    from lm_eval.evaluator import simple_evaluate

    known = {"include_path", *inspect.signature(simple_evaluate).parameters} - {"model", "model_args", "task_manager"}
    for name in sorted(options.keys() - known):
        raise UserError(f"{key}.{name} is not an option of the harness.{did_you_mean(name, known, f'{key}.')}")
    _task_manager(_listed(options["tasks"]), options.get("include_path"), key)


def score(result: RunResult, tasks: str | list[str], include_path: str | None, options: dict[str, Any]) -> None:
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from hftrain.models.load import load_for_inference
    from hftrain.publish.verify import load_tokenizer

    folder, settings = Path(result.model_dir or ""), ModelConfig.model_validate(result.config["model"])
    # Loaded by us, because the harness would not give an adapter its added tokens and stop ids.
    qlora = result.config["peft"]["name"] == "qlora"
    model = load_for_inference(
        folder, kind_of(result.config["method"]["model"]), settings, options.pop("device", None), qlora
    )
    tokenizer = load_tokenizer(folder, settings.trust_remote_code)
    scored = simple_evaluate(
        HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=options.pop("batch_size", 8)),
        tasks=_listed(tasks),
        task_manager=_task_manager(_listed(tasks), include_path, "hooks"),
        **{"log_samples": False} | options,
    )
    kept = {key: scored[key] for key in ("results", "groups", "n-shot", "n-samples", "samples") if key in scored}
    path = result.output_dir / "lm_eval.json"
    write_text(path, json.dumps(kept, indent=2, default=str) + "\n")
    for task, metrics in kept["results"].items():
        shown = [f"{name} {value:.4f}" for name, value in metrics.items() if _is_score(name, value)]
        log.info("%s: %s", task, "; ".join(shown).replace(",none", ""))
    log.info("The harness's results are in %s", path)


def _task_manager(tasks: list[str], include_path: str | None, key: str) -> Any:
    from lm_eval.tasks import TaskManager

    if include_path and not Path(include_path).is_dir():
        raise UserError(f"{key}.include_path: {include_path} is not a folder of task files.")
    # Indexing the harness's own thousands of tasks is slow, so it is skipped when the user's files suffice.
    for include_defaults in (False, True):
        manager = TaskManager(include_path=include_path, include_defaults=include_defaults)
        if not (unknown := [task for task in tasks if task not in manager.all_tasks]):
            return manager
    raise UserError(f"{key}.tasks: there is no task '{unknown[0]}'.{did_you_mean(unknown[0], manager.all_tasks)}")


def _listed(tasks: str | list[str]) -> list[str]:
    return [tasks] if isinstance(tasks, str) else tasks


def _is_score(name: str, value: object) -> bool:
    return isinstance(value, float) and "_stderr" not in name
