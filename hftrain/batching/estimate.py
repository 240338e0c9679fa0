"""A job's peak memory and checkpoint size, worked out without its weights."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from transformers.trainer_utils import has_length

from hftrain.batching.memory import activation_bytes_per_token, parameter_count, token_budget
from hftrain.batching.plan import StepPlan
from hftrain.config.schema import Config
from hftrain.devices.engine import engine_name, is_sharded, world_size
from hftrain.packed.gated import gated_layers
from hftrain.packed.head import chunk_size
from hftrain.packed.layouts import to_items
from hftrain.packed.packing import Limits, pack
from hftrain.traits import trainer_class, traits_of

_CPU_HEAP_OVERHEAD = 1.5  # Freed temporaries leave holes between the activations.


@dataclass
class Estimate:
    """Bytes. The first three are for one process."""

    weights: int
    optimizer: int
    activations: int
    checkpoint: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations


def estimate_memory(model: Any, config: Config, args: Any, train: Any, frozen_size: int) -> Estimate:
    """Assumes AdamW. `frozen_size` is the bytes of one weight that is not trained."""
    trainable = sum(parameter_count(parameter) for parameter in model.parameters() if parameter.requires_grad)
    frozen = frozen_size * (sum(map(parameter_count, model.parameters())) - trainable)
    if config.peft.name == "qlora":  # Embeddings and the head are not quantised; the rest takes 4.13 bits.
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        kept = frozen_size * sum(map(parameter_count, {layer.weight for layer in layers if layer is not None}))
        frozen = kept + int((frozen - kept) / frozen_size * 4.13 / 8)
    stage = args.deepspeed_plugin.zero_stage if args.deepspeed_plugin else 3 if engine_name() == "fsdp" else 0
    state_shards, gradient_shards, weight_shards = (world_size() if stage >= level else 1 for level in (1, 2, 3))
    return Estimate(
        weights=(frozen + 4 * trainable) // weight_shards,
        optimizer=4 * trainable // gradient_shards + 8 * trainable // state_shards,
        activations=_activations(model, config, args, train, state_shards),
        checkpoint=(16 if stage else 12) * trainable,
    )


def _activations(model: Any, config: Config, args: Any, train: Any, shards: int) -> int:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return 0
    budget = config.packing.token_budget or token_budget(model, args, shards)
    tokens = _most_tokens_at_once(config, args, train, budget)
    size = 2 if args.bf16 or args.fp16 else 4
    lean = config.packing.enabled and traits_of(trainer_class(config.trainer)).packs and bool(gated_layers(model))
    lean &= not (is_sharded() or args.activation_checkpointing)
    total = tokens * activation_bytes_per_token(model.config, size, args.activation_checkpointing, lean)
    total = int(total * _CPU_HEAP_OVERHEAD) if args.device.type == "cpu" else total
    if (head := model.get_output_embeddings()) is not None:
        total += 4 * min(tokens, chunk_size(len(head.weight), args.device)) * len(head.weight)
        total += 4 * head.weight.numel() * head.weight.requires_grad
    return total


def _most_tokens_at_once(config: Config, args: Any, train: Any, budget: int) -> int:
    """Over a sample of the run's first steps."""
    count = min(args.max_steps if args.max_steps > 0 else 200, 200)
    if has_length(train):
        plan = StepPlan(train, config.train_batch_size, config.seed, config.data.shuffle)
        steps = [[train[index] for index in indices] for indices in islice(plan, count)]
    else:
        steps = [list(islice(train, config.train_batch_size))]
    if not all(isinstance(steps[0][0].get(name), list) for name in ("input_ids", "labels")):
        return budget
    rows = [row for step in steps for row in pack(to_items(step), Limits(budget))]
    return max(row.input_ids.size + (row.trunk.input_ids.size if row.trunk else 0) for row in rows)
