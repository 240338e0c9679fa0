"""A Trainer's own metrics on the held-out data, and the examples that its model finds hardest."""

import heapq
import os.path
from typing import Any

from hftrain.config.schema import Config
from hftrain.records import IGNORE


def held_out_losses(
    trainer: Any, datasets: dict[str, Any], tokenizer: Any, config: Config
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    if not hasattr(trainer, "example_losses") or tokenizer is None:
        return trainer.evaluate(), []
    losses = {name: trainer.example_losses(dataset) for name, dataset in datasets.items()}
    # SFT's metrics are these losses, so one pass gives both.
    if config.trainer.target == Config.model_fields["trainer"].default.target:
        scores = {"eval_loss": _mean([pair for pairs in losses.values() for pair in pairs])}
        scores |= {f"eval_{name}_loss": _mean(pairs) for name, pairs in losses.items() if len(losses) > 1}
    else:
        scores = trainer.evaluate()
    ranked = (
        (loss / count, name, index)
        for name, pairs in losses.items()
        for index, (loss, count) in enumerate(pairs)
        if count
    )
    worst = [
        {"source": name, "index": index, "loss": loss, **_show(datasets[name], index, tokenizer, trainer.model)}
        for loss, name, index in heapq.nlargest(config.evaluation.samples, ranked)
        if loss < float("inf")
    ]
    return scores, worst


def _mean(pairs: list[tuple[float, int]]) -> float:
    return sum(loss for loss, _ in pairs) / max(sum(count for _, count in pairs), 1)


def _show(dataset: Any, index: int, tokenizer: Any, model: Any) -> dict[str, str]:
    """The text up to the first trained token, less the lines that the other examples also begin with, and the rest."""
    example = dataset[index]
    ids, labels = list(example["input_ids"]), example.get("labels", example.get("label"))
    if isinstance(labels, int):
        return {"prompt": tokenizer.decode(ids, skip_special_tokens=True), "reference": model.config.id2label[labels]}
    start = next((at for at, label in enumerate(labels if labels is not None else []) if label != IGNORE), 0)
    prompt = tokenizer.decode(ids[:start])
    others = [tokenizer.decode(dataset[at]["input_ids"]) for at in range(0, len(dataset), len(dataset) // 8 + 1)]
    shared = os.path.commonprefix([prompt, *others]).rfind("\n") + 1 if len(dataset) > 1 else 0  # noqa: RUF071
    shared = shared if prompt[shared:] else 0
    return {"prompt": "…" * bool(shared) + prompt[shared:], "reference": tokenizer.decode(ids[start:])}
