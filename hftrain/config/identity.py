"""Which settings define a run. The others may change between one start and the next."""

from typing import Any

from hftrain.config.schema import Config


def defining_settings(config: Config) -> dict[str, Any]:
    values = config.to_dict()
    return {key: values[key] for key in ("method", "model", "peft", "data", "train_batch_size", "seed", "args")}
