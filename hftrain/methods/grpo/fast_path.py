"""GRPO with each prompt computed once, in sampling and in training. The loss is still TRL's own code."""

import copy
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hftrain.batching.memory import loaded_token_budget
from hftrain.console import log
from hftrain.devices.engine import engine_name, is_sharded
from hftrain.devices.patches import keep_freed_memory
from hftrain.generation.choosing import Cuts
from hftrain.generation.sampling import generate, without_dropout
from hftrain.headline import Headline
from hftrain.kernels.choice import choose_layers
from hftrain.kernels.layers import FastLayers
from hftrain.packed.lengths import rope_boundary
from hftrain.packed.log_probs import Scorer, by_owner
from hftrain.packed.packing import Limits
from hftrain.packed.probe import choose_forward
from hftrain.records import IGNORE, Example
from hftrain.traits import MemoryUse, StartingPoint
from hftrain.with_trl import TrlMethod, trl

_CPU_TOKENS = 640  # In a pass. The peak then stays below that of TRL at its fastest.
# With the values that the fast path can do. Several make one completion's loss depend on the others in its batch.
_LACKED = {
    **dict.fromkeys(("use_vllm", "use_transformers_continuous_batching", "use_liger_kernel"), (False, None)),
    **dict.fromkeys(("cast_lm_head_to_fp32", "use_adaptive_entropy", "entropy_coef"), (False, None)),
    "top_entropy_quantile": (1,),
}
_LACKED_IN_SAMPLING = {
    "repetition_penalty": (1, None),
    "generation_kwargs": ({}, None),
    "cache_implementation": (None,),
}


@dataclass
class _MicroBatch:
    """One of TRL's, with the log-probabilities of its completions as they become known."""

    inputs: dict[str, Any]
    found: dict[int, Tensor] = field(default_factory=dict)

    def log_probs(self, own: dict[int, Tensor]) -> Tensor:
        """With stand-ins for the other completions."""
        known = self.inputs.get("old_per_token_logps")
        table = (
            torch.zeros_like(self.inputs["completion_mask"], dtype=torch.float32) if known is None else known.clone()
        )
        for row, values in own.items():
            table[row, : len(values)] = values
        return table


class FastGrpo(TrlMethod, trl.GRPOTrainer):
    """TRL cuts a step into micro-batches that mix the groups. They wait here for the last, and are packed together."""

    starting_point = StartingPoint(metric="reward", greater_is_better=True)
    _waiting: list[_MicroBatch] | None = None
    _started = 0.0

    @cached_property
    def scorer(self) -> Scorer | None:
        """None means TRL's path. It is chosen at the first batch, when the model is on its devices."""
        if obstacle := self._obstacle():
            log.info("Fast path  off, using TRL's: %s", obstacle)
            return None
        if self.args.device.type == "cpu":
            keep_freed_memory()
        budget = self.run_config.packing.token_budget or loaded_token_budget(
            self.model, self.args, MemoryUse(head="lean", cpu_tokens=_CPU_TOKENS), self.optimizer, self.is_in_train
        )
        limits = Limits(min(gather_object([budget])), self.run_config.args.get("per_device_train_batch_size"))
        limits.trunks = not (self.args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        limits.rope_boundary = rope_boundary(self.model)
        limits.alone_from = limits.rope_boundary + 1
        with torch.random.fork_rng(devices=[]):
            scorer = Scorer.of(choose_forward(self, True, limits), limits, self.temperature)
        if scorer is None:
            log.info("Fast path  off, using TRL's: this model cannot take it")
        elif lacked := _lacked(self.args, _LACKED_IN_SAMPLING):
            log.info("Sampling   by transformers, which computes a prompt for each completion: %s", lacked)
        return scorer

    @cached_property
    def fast_layers(self) -> FastLayers:
        return choose_layers(self, self.scorer is not None)

    def _obstacle(self) -> str:
        if not self.run_config.packing.enabled:
            return "packing.enabled=false"
        if is_sharded():
            return f"it does not run under {engine_name()}"
        if self.aux_loss_enabled:
            return "the router's balancing loss counts each prompt once for each completion"
        if self.tools or self.rollout_func or self.environment_factories:
            return "it does not call tools or rollout functions"
        return _lacked(self.args, _LACKED)

    # Overrides of TRL's trainer.

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self.scorer is None or _lacked(self.args, _LACKED_IN_SAMPLING):
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        groups = [(prompt, len(list(same))) for prompt, same in groupby(prompt_ids)]
        with without_dropout(self.model), self.accelerator.autocast(), self.fast_layers.in_use():
            replies = generate(
                self.model,
                [prompt for prompt, _ in groups],
                self.eos_token_ids,
                self.max_completion_length or 2**31,
                batch_size=len(groups),
                temperature=self.temperature,
                seed=int(torch.randint(2**62, ())),  # Checkpoints keep the state that this is drawn from.
                copies=[count for _, count in groups],
                cuts=Cuts(self.top_k, self.top_p, self.min_p),
            )
        return [reply.with_stop for reply in replies], None, None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """TRL asks this of the reference, of the weights that sampled, and in evaluation."""
        if self.scorer is None or torch.is_grad_enabled():
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        module = self.accelerator.unwrap_model(model)
        with self.accelerator.autocast(), self.fast_layers.in_use():
            found = self.scorer.on(module)(module, _examples(input_ids, attention_mask, logits_to_keep))
        table = pad_sequence([*found, found[0].new_zeros(logits_to_keep)], batch_first=True)[:-1]
        return table, -table, None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self.scorer is None:
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        if self._waiting is None:
            self._waiting, self._started = [], time.perf_counter()
        self._waiting.append(_MicroBatch(self._prepare_inputs(inputs)))
        self._step += 1
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, None
        self._backward(model, batches, self.scorer)
        with torch.no_grad():  # For the loss and the figures that TRL logs.
            tables = [batch.log_probs(batch.found) for batch in batches]
            found = [values for batch in batches for values in batch.found.values()]
            known = torch.cat([tables[0].new_zeros(0), *found])
            total, count = self.accelerator.reduce(torch.stack([known.sum(), known.new_tensor(len(known))]), "sum")
            entropy = -total / count
            losses = [self._trl_loss(batch, table, entropy) for batch, table in zip(batches, tables, strict=True)]
        self._metrics["train"]["step_time"].append(time.perf_counter() - self._started)
        return torch.stack(losses).sum()

    # The rest.

    def _backward(self, model: nn.Module, batches: list[_MicroBatch], scorer: Scorer) -> None:
        places, examples = [], []
        for batch in batches:
            ids, mask = (
                torch.cat([batch.inputs[f"{side}_{kind}"] for side in ("prompt", "completion")], 1)
                for kind in ("ids", "mask")
            )
            advantages = batch.inputs["advantages"].tolist()
            for at, example in enumerate(_examples(ids, mask, batch.inputs["completion_ids"].shape[1])):
                if self.beta or advantages[at]:  # Otherwise its loss and its gradient are zero.
                    places.append((batch, at))
                    examples.append(example)
        rows = scorer.rows(examples)
        with scorer.forward.attention(), self.fast_layers.in_use():
            while rows:
                row = rows.pop(0)
                with self.accelerator.no_sync(model) if rows else nullcontext():
                    with self.compute_loss_context_manager():
                        values = scorer.of_row(model, row)
                    owners = [(*places[owner], own) for owner, own in by_owner(row, values)]
                    loss = 0 * values.sum()
                    for batch in batches:
                        if own := {at: each for owner, at, each in owners if owner is batch}:
                            loss = loss + self._trl_loss(batch, batch.log_probs(own))
                            batch.found |= {at: each.detach() for at, each in own.items()}
                    self.accelerator.backward(loss)

    def _trl_loss(self, batch: _MicroBatch, log_probs: Tensor, entropy: Tensor | None = None) -> Tensor:
        """With an `entropy`, TRL logs its figures, which every rank must do equally often. Without, it tells nobody."""
        trainer, entropies = copy.copy(self), torch.zeros_like(log_probs) + (0 if entropy is None else entropy)
        trainer._get_per_token_logps_and_entropies = lambda *_, **__: (log_probs, entropies, None)  # type: ignore[method-assign]
        if entropy is None:
            trainer._metrics = defaultdict(lambda: defaultdict(list))
            alone = dict.fromkeys(("gather", "reduce"), lambda tensor, **_: tensor)
            trainer.accelerator = SimpleNamespace(num_processes=self.accelerator.num_processes, **alone)
        return trainer._compute_loss(self.model, batch.inputs)

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        """A prompt's completions are alike, so each prompt counts once."""
        spread = scores.get("eval_reward_std")
        return Headline("reward", True, held_out, standard_error=spread and spread / held_out**0.5)


def _examples(ids: Tensor, mask: Tensor, completion_length: int) -> list[Example]:
    """From TRL's padded batch."""
    examples = []
    for tokens, kept in zip(ids.cpu().numpy(), mask.cpu().numpy().astype(bool), strict=True):
        labels = tokens.copy()
        labels[:-completion_length] = IGNORE
        examples.append({"input_ids": tokens[kept], "labels": labels[kept]})
    return examples


def _lacked(args: Any, known: dict[str, tuple[Any, ...]]) -> str:
    names = [f"args.{name}" for name, values in known.items() if getattr(args, name, values[0]) not in values]
    return f"the fast path lacks {' and '.join(names)}" if names else ""
