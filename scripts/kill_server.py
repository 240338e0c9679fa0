"""What the kill test's fork server does once, so that no worker has to. None of it is a run's own state."""

import contextlib
import gc
import importlib

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from hftrain.config.compose import load_config

for name in (
    *("hftrain.cli.main", "hftrain.run", "deepspeed"),  # Trainer imports DeepSpeed if it is installed.
    *(f"hftrain.methods.{name}" for name in ("sft", "classify", "mlm_u", "contraclm", "dpo", "kto", "reward", "rlt")),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "bert")),
):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # This compiles a thousand patterns.
load_config(["model.name=org/model", "data.train=rows.jsonl"])
gc.freeze()  # A worker's collector would copy all of the server's memory.
