"""A Trainer whose optimizer step is a fixed set of examples, however they are spread over ranks and passes."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

from hftrain.batching.loader import Step, StepLoader, StreamLoader
from hftrain.batching.memory import SMALLEST_BUDGET, loaded_token_budget, release_cached_memory
from hftrain.batching.plan import StepPlan
from hftrain.batching.row_losses import StepRowLosses
from hftrain.batching.throughput import Throughput
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.encoder import Encoder
from hftrain.devices.engine import engine_name, is_sharded
from hftrain.devices.patches import keep_freed_memory
from hftrain.errors import UserError
from hftrain.headline import Headline
from hftrain.kernels.choice import choose_layers
from hftrain.kernels.layers import FastLayers
from hftrain.out_of_memory import StepTooLarge, is_out_of_memory
from hftrain.packed.lengths import rope_boundary
from hftrain.packed.packing import Limits, padded_groups
from hftrain.records import Example
from hftrain.traits import StartingPoint, Traits

_EVAL_EXAMPLES_AT_ONCE = 256


@dataclass
class MicroBatch:
    inputs: dict[str, Any]
    size: int
    """Its number of examples; 0 for a filler."""
    indices: Sequence[int] = ()
    """Which of the step's examples they are."""


class StepTrainer(Traits, Trainer):
    """The loss of a step is the sum of `summed_loss` over its micro-batches, divided by `count`.

    As it stands, this trains any model that returns its mean loss over examples. Trainer sees each step as one
    batch, so it accumulates nothing itself.
    """

    starting_point = StartingPoint()
    control: Any
    fast_layers = FastLayers()
    task_encoder: Encoder | None = None
    """The method's. It is set once the Trainer is built, unless the examples come from `dataset._target_`."""

    def __init__(self, *, run_config: Config, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.run_config = run_config
        self.limits = Limits(0, run_config.args.get("per_device_train_batch_size"))
        self._throughput = Throughput(self.args.device)
        self._only_evaluates = False
        self.example_losses: dict[str, list[tuple[float, int]]] = {}
        """By source, each held-out example's summed loss and count, if the last evaluation's were noted."""
        self._noted: np.ndarray | None = None
        self._notes_losses, self._evaluated = False, 0
        self.row_losses = StepRowLosses(self.count)
        self.add_callback(_PrepareOnTrainBegin(self))
        self.add_callback(self.row_losses)

    # What a method overrides.

    def count(self, examples: Sequence[Example]) -> int:
        """What the summed loss of these examples is divided by."""
        return len(examples)

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        """The micro-batches of every rank. All ranks compute the same split, so they need not talk."""
        lengths = [max(self.size_of(example), 1) for example in examples]
        return padded_groups(lengths, self.limits, self.args.world_size)

    def collate(self, examples: Sequence[Example], part: Any | None) -> Any:
        """The input of `summed_loss` for one part of `split`; for None, one whose loss and gradient are zero."""
        chosen = [examples[index] for index in part or [0]]
        return MicroBatch(self._prepare_inputs(self.data_collator(chosen)), len(part or []), part or [])

    def summed_loss(self, model: nn.Module, batch: Any) -> Tensor:
        outputs = model(**batch.inputs)
        loss = outputs if isinstance(outputs, Tensor) else outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        return loss * batch.size

    def prepare(self) -> None:
        """Runs when the model is on its devices, before its first batch."""
        if self.args.device.type == "cpu":
            keep_freed_memory()
        budget = self.run_config.packing.token_budget or loaded_token_budget(
            self.model,
            self.args,
            type(self).memory_use(self.run_config, self.args),
            self.optimizer,
            not self._only_evaluates,
        )
        self.limits.tokens = min(gather_object([budget]))
        self.limits.rope_boundary = rope_boundary(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
        self.limits.alone_from = self.limits.rope_boundary + 1
        self.fast_layers = choose_layers(self, self.run_config.packing.enabled, self.ignores_padding)
        if self.args.device.type == "cpu" and self.run_config.packing.enabled:
            self.limits.spare_a_cpu_padding(self.fast_layers.skips_padding)

    def passes(self) -> AbstractContextManager[Any]:
        """Held around the forward and backward passes of a step, and around evaluation."""
        return self.fast_layers.in_use()

    def start_head(self) -> str | None:
        """Before a new run's first step: set a new head's weights from the data, and say what they start from."""
        return None

    # Overrides of transformers' Trainer.

    def get_train_dataloader(self) -> Any:
        config, args = self.run_config, self.args
        if not has_length(self.train_dataset):
            stream = StreamLoader(self.train_dataset, config.train_batch_size)
            self.callback_handler.callbacks.insert(0, stream)  # Its file must be saved before the manifest is.
            return stream
        plan = StepPlan(
            self.train_dataset, config.train_batch_size, config.seed, config.data.shuffle, args.dataloader_drop_last
        )
        if not plan.steps:
            raise UserError("There are fewer examples than train_batch_size. Remove args.dataloader_drop_last.")
        return StepLoader(plan, args.dataloader_num_workers)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.resume(num_batches, self.args.resume_from_checkpoint)
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        return self.run_config.train_batch_size

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None) -> Tensor:
        examples = inputs["examples"]
        self._throughput.start()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        while (loss := self._try_step(model, examples)) is None:
            self.row_losses.forget_step()
            self._shrink_step(model, examples)
        self.row_losses.end_step(examples, self.state.global_step)
        tokens = sum(map(self.size_of, examples))
        self.state.num_input_tokens_seen += tokens
        self._throughput.tokens += tokens
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._throughput.tokens:
            logs["tokens_per_second"] = round(self._throughput.take_rate(), 1)
        super().log(logs, start_time)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._throughput.pause()
        super().save_model(*args, **kwargs)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss over all eval data, and over each source when there are several."""
        self._throughput.pause()
        started = time.perf_counter()
        datasets = self.eval_dataset if eval_dataset is None else eval_dataset
        datasets = datasets if isinstance(datasets, dict) else {"": datasets}
        while (totals := self._try_evaluation(datasets)) is None:
            self._halve_budget("evaluation")
        scores = {"loss": sum(loss for loss, _ in totals.values()) / max(sum(n for _, n in totals.values()), 1)}
        if len(totals) > 1:
            scores |= {f"{name}_loss": loss / max(count, 1) for name, (loss, count) in totals.items()}
        scores |= self.eval_scores() | {"runtime": round(time.perf_counter() - started, 3)}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def eval_scores(self) -> dict[str, float]:
        """Further metrics, from what `summed_loss` noted on each rank during this evaluation."""
        return {}

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        if not (pairs := [pair for pairs in self.example_losses.values() for pair in pairs]):
            return None
        losses, counts = np.array(pairs).T
        return Headline("loss", False, len(pairs), lambda kept: losses[kept].sum() / max(counts[kept].sum(), 1))

    # The rest.

    def held_out_positions(self, indices: Sequence[int]) -> list[int]:
        """Of a micro-batch's examples, among all that are being evaluated."""
        return [self._evaluated + index for index in indices]

    def note_losses(self, indices: Sequence[int] | np.ndarray, losses: Tensor) -> None:
        """For `summed_loss` to say which example each of its terms is from, so that the worst can be shown."""
        if self._noted is not None:
            self._notes_losses = True
            np.add.at(self._noted, np.asarray(indices, int), losses.float().cpu().numpy())
        elif self.model.training:
            self.row_losses.note(indices, losses)

    def own_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, bool]]:
        """This rank's micro-batches, each with whether it is the last."""
        shares = self.split(examples)
        own = shares[self.args.process_index]
        # DDP talks once a step. The other engines talk in every pass, so all ranks must make equally many.
        passes = max(1, max(map(len, shares)) if is_sharded() else len(own))
        for number in range(passes):  # Popping lets go of what a finished part holds.
            yield self.collate(examples, own.pop(0) if own else None), number == passes - 1

    def eval_chunks(self, dataset: Any) -> Iterator[list[Example]]:
        """The dataset in pieces. While one is in use, the model is ready to be evaluated."""
        if not self.limits.tokens:
            self._only_evaluates = True
            self.prepare()
        self.model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        with torch.no_grad(), self.accelerator.autocast(), self.passes():
            for start in range(0, len(dataset), _EVAL_EXAMPLES_AT_ONCE):
                yield [dataset[index] for index in range(start, min(start + _EVAL_EXAMPLES_AT_ONCE, len(dataset)))]

    def size_of(self, example: Example) -> int:
        return self.task_encoder.count_tokens(example) if self.task_encoder else len(example.get("input_ids", ()))

    def _total_loss(self, name: str, dataset: Any) -> tuple[float, int]:
        loss, count, noted = 0.0, 0, np.zeros(len(dataset))
        counts: list[int] = []
        for examples in self.eval_chunks(dataset):
            self._noted = noted[len(counts) :]
            loss += sum(self.summed_loss(self.model, batch).item() for batch, _ in self.own_batches(examples))
            count += self.count(examples)
            counts += [self.count([example]) for example in examples]
            self._evaluated += len(examples)
        self._noted, noted = None, np.sum(gather_object([noted]), axis=0)
        is_noted = any(gather_object([self._notes_losses]))
        self.example_losses[name] = list(zip(noted.tolist(), counts, strict=True)) if is_noted else []
        return sum(gather_object([loss])), count

    def _try_step(self, model: nn.Module, examples: Sequence[Example]) -> Tensor | None:
        """This rank's part of the step's loss; None if the step ran out of memory and can be repeated."""
        # Every engine averages over ranks, and Trainer does the same to the logged loss.
        scale = self.args.world_size / max(self.count(examples), 1)
        total = torch.zeros((), device=self.args.device)
        options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
        try:
            with self.passes():
                for batch, is_last in self.own_batches(examples):
                    self.accelerator.sync_gradients = is_last
                    with self.accelerator.no_sync(model) if engine_name() == "ddp" and not is_last else nullcontext():
                        with self.compute_loss_context_manager():
                            loss = self.summed_loss(model, batch) * scale
                        self.accelerator.backward(loss, **options)
                    total += loss.detach()
        except (RuntimeError, MemoryError) as error:
            if _can_repeat(error) and (self.limits.tokens >= SMALLEST_BUDGET or self._may_turn_on_checkpointing()):
                return None
            if is_out_of_memory(error):
                raise StepTooLarge(str(error)) from error
            raise
        return total

    def _try_evaluation(self, datasets: dict[str, Any]) -> dict[str, tuple[float, int]] | None:
        """Each source's summed loss and count; None if they ran out of memory and can be repeated."""
        self._evaluated = 0
        try:
            return {name: self._total_loss(name, dataset) for name, dataset in datasets.items()}
        except (RuntimeError, MemoryError) as error:
            self._noted = None
            if _can_repeat(error) and self.limits.tokens >= SMALLEST_BUDGET and self._discard_evaluation():
                return None
            raise

    def _discard_evaluation(self) -> bool:
        """Forget an unfinished evaluation. That cannot be done to what a subclass notes for its `eval_scores`."""
        return type(self).eval_scores is StepTrainer.eval_scores

    def _shrink_step(self, model: nn.Module, examples: Sequence[Example]) -> None:
        """A smaller budget costs less time than checkpointing, but does nothing for an example that fills a pass."""
        model.zero_grad()
        tokens, longest = self.limits.tokens, max(map(self.size_of, examples))
        if tokens > max(longest, SMALLEST_BUDGET - 1) or not self._may_turn_on_checkpointing():
            return self._halve_budget("step")
        _free_failed_pass()
        log.warning("Out of memory at an example of %d tokens; turning on activation checkpointing.", longest)
        self.args.activation_checkpointing = True
        options = dict(self.args.activation_checkpointing_kwargs or {})
        for_model = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        self.model.activation_checkpointing_enable(options or None, **for_model)
        if self.packs:  # The packed pass is chosen for the model as it is run.
            self.prepare()
            self.limits.tokens = min(self.limits.tokens, tokens)

    def _halve_budget(self, work: str) -> None:
        _free_failed_pass()
        self.limits.tokens //= 2
        log.warning("Out of memory; repeating the %s with %d tokens a pass.", work, self.limits.tokens)

    def _may_turn_on_checkpointing(self) -> bool:
        is_chosen = self.args.activation_checkpointing or "activation_checkpointing" in self.run_config.args
        return not is_chosen and getattr(self.model, "supports_gradient_checkpointing", False)


def _can_repeat(error: BaseException) -> bool:
    """Other ranks would be left waiting in a collective, so only a lone process can start again."""
    return is_out_of_memory(error) and engine_name() == "single"


def _free_failed_pass() -> None:
    gc.collect()
    release_cached_memory()


class _PrepareOnTrainBegin(TrainerCallback):
    def __init__(self, trainer: StepTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._only_evaluates = False
        self.trainer.prepare()
