"""A Trainer whose examples are pictures or sounds. Each rank decodes only its own, ahead of time if it has workers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from accelerate.utils import gather_object
from torch.nn.modules.batchnorm import _BatchNorm

from hftrain.batching.loader import StepLoader
from hftrain.batching.trainer import MicroBatch, StepTrainer
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.media_encoder import MediaEncoder
from hftrain.devices.transfer import in_precision
from hftrain.errors import UserError
from hftrain.headline import Headline, commonest
from hftrain.kernels.choice import first_weight
from hftrain.packed.packing import Limits, padded_groups
from hftrain.records import Example
from hftrain.traits import MemoryUse

_GPU_WORKERS = 4  # On a CPU, workers would only take cores from the model.
_CPU_TOKENS = 2560  # One picture is hundreds of tokens, and each pass adds up every weight's gradient.


def loader_workers(config: Config, args: Any) -> int:
    return config.args.get("dataloader_num_workers", 0 if args.device.type == "cpu" else _GPU_WORKERS)


@dataclass
class OwnShare:
    """Decodes a rank's examples. The draws follow from the seed, the step and the example's place in the step."""

    encoder: MediaEncoder
    seed: int
    rank: int
    ranks: int

    def __call__(self, examples: list[Example], step: int) -> list[Example]:
        sizes = [self.encoder.count_tokens(example) for example in examples]
        own = {index for group in padded_groups(sizes, Limits(0), self.ranks)[self.rank] for index in group}
        return [self.loaded(each, step, index) if index in own else each for index, each in enumerate(examples)]

    def loaded(self, example: Example, step: int, index: int) -> Example:
        if "loaded" in example:
            return example
        return example | {"loaded": self.encoder.load(example, np.random.default_rng([self.seed, step, index]))}


@dataclass
class MediaBatch(MicroBatch):
    examples: Sequence[Example] = ()


class MediaTrainer(StepTrainer):
    evaluation_repeats = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.guessed: dict[str, str] = {}
        """What the last evaluation made of each file, by its content."""
        self._outcomes: list[tuple[int, str, str, str]] = []
        self._scored: list[tuple[str, str]] = []
        self._batch_norms = [layer for layer in self.model.modules() if isinstance(layer, _BatchNorm)]

    # What a method overrides, besides `summed_loss`.

    def measures(self, answers: list[str], guesses: list[str]) -> dict[str, float]:
        raise NotImplementedError

    # The rest.

    @property
    def encoder(self) -> MediaEncoder:
        return cast(MediaEncoder, self.task_encoder)

    @classmethod
    def check_config(cls, config: Config) -> None:
        if config.dataset or config.model.target or config.tokenizer:
            raise UserError(
                f"method={config.method.name} needs model.name and data.train, and takes no _target_ there."
            )
        if config.args.get("neftune_noise_alpha"):
            raise UserError(f"args.neftune_noise_alpha does not apply to method={config.method.name}. Remove it.")

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        return MemoryUse(head="lean", cpu_tokens=_CPU_TOKENS)  # Few of a pass's tokens reach the head.

    def prepare(self) -> None:
        super().prepare()
        self.limits.examples = self.encoder.examples_a_pass or self.limits.examples
        if self._batch_norms and not self._only_evaluates:
            log.info("BatchNorm  keeps its saved statistics, so that the loss does not depend on the split into passes")

    @contextmanager
    def passes(self) -> Iterator[None]:
        for layer in self._batch_norms:
            layer.eval()
        with super().passes():
            yield

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if isinstance(loader, StepLoader) and (workers := loader_workers(self.run_config, self.args)):
            return StepLoader(loader.plan, workers, self._own_share())
        return loader

    def collate(self, examples: Sequence[Example], part: Any | None) -> MediaBatch:
        indices = part or [0]
        chosen = [examples[index] for index in indices]
        if self.model.training:
            chosen = [self._own_share().loaded(examples[index], self.state.global_step, index) for index in indices]
        with torch.autocast("cpu", enabled=False):  # Whisper's processor computes with torch.
            batch = self.encoder.collate(chosen)
        inputs = in_precision(self._prepare_inputs(batch), first_weight(self.model).dtype)
        return MediaBatch(inputs, len(part or []), part or [], chosen[: len(part or [])])

    def note_guesses(self, batch: MediaBatch, guesses: Sequence[str]) -> None:
        # A filler has a guess, but no example.
        for at, example, guess in zip(self.held_out_positions(batch.indices), batch.examples, guesses, strict=False):
            self._outcomes.append((at, example["content"], self.encoder.describe(example)["label"], guess))

    def eval_scores(self) -> dict[str, float]:
        outcomes, self._outcomes = sorted(gather_object(self._outcomes)), []
        self.guessed = {content: guess for _, content, _, guess in outcomes}
        self._scored = [(answer, guess) for _, _, answer, guess in outcomes]
        return self.measures([answer for answer, _ in self._scored], [guess for _, guess in self._scored])

    def headline(self, scores: dict[str, float], held_out: int) -> Headline | None:
        if not (point := self.starting_point) or point.metric == "loss":
            return super().headline(scores, held_out)
        constant = commonest([answer for answer, _ in self._scored], "answer")
        headline = Headline.of_measures(point.metric, point.greater_is_better, self.measures, self._scored, constant)
        return replace(headline, classes=self._scored if headline.is_share else ())

    def _discard_evaluation(self) -> bool:
        self._outcomes = []
        return True

    def _own_share(self) -> OwnShare:
        return OwnShare(self.encoder, self.run_config.seed, self.args.process_index, self.args.world_size)
