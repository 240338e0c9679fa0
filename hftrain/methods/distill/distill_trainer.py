"""`SftTrainer` with a teacher. Both models take the same packed rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from accelerate.utils import gather_object
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import is_deepspeed_zero3_enabled

from hftrain.batching.loader import Step
from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.prepared import PreparedData
from hftrain.devices.engine import engine_name, is_sharded
from hftrain.errors import UserError
from hftrain.generation.choosing import Cuts
from hftrain.generation.sampling import generate, without_dropout
from hftrain.kernels.choice import checked_layers
from hftrain.kernels.layers import FastLayers
from hftrain.methods.distill.divergences import Divergence, divergence, in_chunks
from hftrain.methods.distill.teacher import (
    Teacher,
    check_context,
    check_teacher,
    is_teacher,
    is_the_students_base,
    load_teacher,
)
from hftrain.methods.sft import SftTrainer
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import Batch, count_targets
from hftrain.packed.lengths import rope_boundary
from hftrain.packed.probe import has_low_precision, probe
from hftrain.records import IGNORE, Example
from hftrain.traits import MemoryUse, StartingPoint

_CPU_TOKENS = 512  # In a pass. The teacher needs the memory that longer ones would take.
_CHUNK_ELEMENTS = {"cpu": 2**23, "other": 2**25}  # Of logits. A divergence holds several tensors of that size.


@dataclass
class _WithOwnLosses(Forward):
    own_losses: Callable[[Batch, Tensor, Any, Tensor], Tensor] = field(kw_only=True)

    def head_losses(self, batch: Batch, hidden: Tensor, own: Any, targets: Tensor, summed: bool) -> Tensor:
        return self.own_losses(batch, hidden, own, targets)[:, None]


class DistillTrainer(SftTrainer):
    starting_point = StartingPoint(rate=1e-4, epochs=3, metric="kl")

    def __init__(
        self,
        *,
        data: PreparedData,
        teacher: str | None = None,
        divergence: Divergence = "forward_kl",
        temperature: PositiveFloat = 1.0,
        label_weight: Annotated[float, Field(ge=0, le=1)] = 0.0,
        answers: Literal["data", "student"] = "data",
        max_new_tokens: PositiveInt = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.divergence, self.temperature, self.label_weight = divergence, temperature, label_weight
        self.samples_answers, self.max_new_tokens = answers == "student", max_new_tokens
        longest = data.summary.get("max_length" if data.summary.get("streaming") else "longest", 0)
        check_context(self.run_config, longest + self.samples_answers * max_new_tokens)
        self._module = self.model
        self._teacher_model = load_teacher(self.run_config, self.model, self.args)
        self._taught: dict[int, Tensor] = {}
        self._weights = np.zeros((0, 2), np.float32)
        self._held_out = np.zeros(2)  # The summed KL, and its count.

    @classmethod
    def check_config(cls, config: Config) -> None:
        if config.args.get("torch_compile"):
            raise UserError("args.torch_compile is not supported by method=distill. Remove it.")
        check_teacher(config)
        options = config.trainer.options
        if options.get("answers") == "student" and config.data.train_on == "everything":
            raise UserError("trainer.answers=student must know where an answer starts. Remove data.train_on.")
        if config.model.name and is_teacher(config, config.model.name) and not options.get("label_weight"):
            log.warning(
                "The student starts as the teacher, so it has nothing to learn. Name a better teacher or, to learn the "
                "data while staying near this one, set trainer.label_weight=0.5."
            )

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        others = () if is_the_students_base(config) else (config.trainer.options["teacher"],)
        return replace(super().memory_use(config, args), other_models=others, cpu_tokens=_CPU_TOKENS)

    def prepare(self) -> None:
        super().prepare()
        model, student = self._teacher_model, self.forward
        if model is self._module:
            self.teacher = Teacher(student, FastLayers(), is_student=True)
        else:
            with self.accelerator.autocast():
                plain, is_low = Forward(model, self.args.device), has_low_precision(model, self.args)
                forward, reason = probe(model, plain, bool(student.kernel), self.limits.trunks, is_low)
                layers = checked_layers(model) if self.run_config.packing.enabled else FastLayers()
            self.teacher = Teacher(forward, layers, is_student=False)
            self.limits.rope_boundary = min(self.limits.rope_boundary, rope_boundary(model))
            self.limits.alone_from = min(self.limits.alone_from, self.limits.rope_boundary + 1)
            if student.kernel and not forward.kernel:
                log.info("Teacher    needs padded batches, so the student takes them too: %s", reason)
                student = replace(student, kernel=None)
        for role, is_usual in (("student", student.transform), ("teacher", self.teacher.has_usual_head)):
            if not is_usual:
                raise UserError(f"method=distill cannot make the {role}'s logits in pieces. Choose another {role}.")
        common = (student.module, student.device, student.kernel, student.transform, student.sharded)
        self.forward = _WithOwnLosses(*common, own_losses=self._losses)

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None) -> Tensor:
        examples = self._with_samples(inputs["examples"]) if self.samples_answers else inputs["examples"]
        return super().training_step(model, {"examples": examples}, num_items_in_batch)

    def note_losses(self, indices: Sequence[int] | np.ndarray, losses: Tensor) -> None:
        """In training they are distances from the teacher, which say nothing of a row's answer."""
        if not self.model.training:
            super().note_losses(indices, losses)

    def own_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, bool]]:
        """The teacher goes through all of them first. A state for each target is small beside a pass's activations."""
        usual = (1 - self.label_weight, self.label_weight)
        self._weights = np.array([example.get("weights", usual) for example in examples], np.float32)
        batches = list(super().own_batches(examples))
        with self.teacher.in_use(), self.accelerator.autocast():
            self._taught = {id(batch): states for batch, states in self.teacher.hidden_states([b for b, _ in batches])}
        while batches:
            yield batches.pop(0)

    def eval_scores(self) -> dict[str, float]:
        (total, count), self._held_out = np.sum(gather_object([self._held_out]), axis=0), np.zeros(2)
        return {"kl": float(total / max(count, 1))}

    def _discard_evaluation(self) -> bool:
        self._held_out = np.zeros(2)
        return True

    def _losses(self, batch: Batch, hidden: Tensor, head: Any, targets: Tensor) -> Tensor:
        """In evaluation, the ordinary loss, so that it can be compared with that of `sft`."""
        transform, taught = self.forward.transform, self._taught.pop(id(batch))
        weights = self.forward.tensor(self._weights[batch.owners])
        assert transform

        def of_chunk(states: Tensor, part: slice) -> Tensor:
            logits, teachers = transform(head(states).float()), self.teacher.logits(taught[part])
            if not self.model.training:
                self._held_out += (divergence("forward_kl", logits, teachers, 1.0).sum().item(), len(logits))
                return functional.cross_entropy(logits, targets[part], reduction="none")
            losses = weights[part, 0] * divergence(self.divergence, logits, teachers, self.temperature)
            if self.label_weight:
                losses = losses + weights[part, 1] * functional.cross_entropy(logits, targets[part], reduction="none")
            return losses

        layer = self.forward.module.get_output_embeddings()
        size = max(_CHUNK_ELEMENTS["cpu" if hidden.is_cpu else "other"] // self.forward.vocabulary, 64)
        if is_sharded() and type(layer) is not nn.Linear:  # The ranks must call its inner modules equally often.
            size = max(len(hidden), 1)
        return in_chunks(of_chunk, hidden, list(layer.parameters()), size)

    def _with_samples(self, examples: list[Example]) -> list[Example]:
        """The student's own last answers, for the teacher to judge, and the data's, for the ordinary loss."""
        self._throughput.start()
        args, prompts = self.args, list(map(_before_last_answer, examples))
        own = range(args.process_index, len(prompts), args.world_size)
        stops = self._module.generation_config.eos_token_id
        seeds = [int(np.random.default_rng([args.seed, self.state.global_step, at]).integers(2**62)) for at in own]
        with without_dropout(self.model), self.accelerator.autocast(), self.fast_layers.in_use():
            replies = generate(
                self.model,
                [prompts[at] for at in own],
                stops if isinstance(stops, list) else [stops],
                self.max_new_tokens,
                batch_size=len(prompts),
                temperature=1.0,
                seed=seeds,
                sharded=args.world_size > 1 and (engine_name() == "fsdp" or is_deepspeed_zero3_enabled()),
                copies=[1] * len(own),
                cuts=Cuts(vocabulary=self.teacher.forward.vocabulary),
            )
        answers = dict(gather_object([(at, reply.with_stop) for at, reply in zip(own, replies, strict=True)]))
        sampled = [
            {"input_ids": prompt + answers[at], "labels": [IGNORE] * len(prompt) + answers[at]}
            for at, prompt in enumerate(prompts)
        ]
        kinds = [
            (sampled, (1 - self.label_weight, 0)),
            *([(examples, (0, self.label_weight))] * bool(self.label_weight)),
        ]
        total = sum(count_targets(rows) for rows, _ in kinds)  # Each term is a mean over its own tokens.
        return [
            row | {"weights": np.multiply(shares, scale)}
            for rows, shares in kinds
            for scale in [total / max(count_targets(rows), 1)]
            for row in rows
        ]


def _before_last_answer(example: Example) -> list[int]:
    """A document is trained from its start, so the student continues its first half."""
    is_trained = np.asarray(example["labels"]) != IGNORE
    starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    is_document = not starts.size or starts[-1] == 1
    return list(example["input_ids"][: max(len(is_trained) // 2, 1) if is_document else starts[-1]])
