"""Reinforcement-learned teachers: GRPO on explanations, rewarded by how much they help a frozen student."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from hftrain.config.schema import Config, ModelConfig
from hftrain.data.padding import pad, pad_inputs
from hftrain.data.tokenizer import load_tokenizer
from hftrain.errors import UserError
from hftrain.generation.sampling import without_dropout
from hftrain.kernels.choice import checked_layers
from hftrain.kernels.layers import FastLayers
from hftrain.methods.grpo import GrpoArguments, GrpoTrainer
from hftrain.methods.grpo.prompt_encoder import PromptEncoder
from hftrain.methods.rlt.layout import TEACHER_SYSTEM, Layouts, cut_explanation, is_turned_off, question_and_solution
from hftrain.models.kinds import CausalLm
from hftrain.models.load import load_saved
from hftrain.models.merging import merged
from hftrain.models.placement import device_map
from hftrain.packed.forward import Forward
from hftrain.packed.lengths import rope_boundary
from hftrain.packed.log_probs import Scorer
from hftrain.packed.probe import has_low_precision, probe
from hftrain.records import IGNORE, Example, Record
from hftrain.runs.exported import check_weights
from hftrain.traits import MemoryUse
from hftrain.with_trl import prepare_frozen

_LIMIT = 100_000


class RltEncoder(PromptEncoder):
    schema = PromptEncoder.schema.append(pa.field("question", pa.string()))

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.tokenizer, self.masker)

    def settings(self) -> Any:
        return TEACHER_SYSTEM

    def inputs(self, record: Record) -> list[Example]:
        """A teacher is shown the solution, and explains it."""
        question, solution = record.prompt_and_reference()
        if not (question and solution and solution.strip()):
            self.counts["with no solution to explain, so asked as a plain prompt"] += 1
            return super().inputs(record)
        return [{"input_ids": self.tokenize.plain([self.layouts.teacher_prompt(question, solution)])[0]}]

    def encode(self, record: Record) -> list[Example]:
        question, solution = question_and_solution(record)
        if is_turned_off(record, self.counts):
            return []
        (ids,) = self.tokenize.plain([self.layouts.teacher_prompt(question, solution)])
        return self.prompt_example(record, ids, solution, question=json.dumps(question))


@dataclass
class StudentReward:
    layouts: Layouts
    solution_min_weight: float = 0.01
    kl_weight: float = 3.0
    kl_max_weight: float = 0.03
    missing_tag_penalty: float = 1.0

    def combine(self, solution: Tensor, gaps: Tensor, closed: bool) -> float:
        """From the student's log-probabilities of the solution, and teacher minus student on the explanation."""
        solution, gaps = solution.clamp(min=-_LIMIT), gaps.clamp(max=_LIMIT)
        helps = solution.mean() + self.solution_min_weight * solution.min()
        surprises = self.kl_weight * gaps.mean() + self.kl_max_weight * gaps.max()
        return (helps - surprises).nan_to_num(-_LIMIT).item() - self.missing_tag_penalty * (not closed)

    def __call__(
        self, teacher: Any, student: Any, examples: Sequence[Example], completions: Sequence[str]
    ) -> list[float]:
        """One pass of each model. Each is a `Scorer`, or has TRL's head. Both apply the temperature."""
        cuts = [cut_explanation(completion) for completion in completions]
        cases = [
            (json.loads(example["question"]), example["reference"], explanation)
            for example, (explanation, _) in zip(examples, cuts, strict=True)
        ]
        taught = _log_probabilities(teacher, [self.layouts.teacher(*case) for case in cases])
        learnt = _log_probabilities(student, [self.layouts.student(*case) for case in cases])
        return [
            self.combine(solution, written - read, closed)
            for (written,), (read, solution), (_, closed) in zip(taught, learnt, cuts, strict=True)
        ]


def _log_probabilities(model: Any, rows: Sequence[tuple[Any, ...]]) -> list[list[Tensor]]:
    """For each row of tokens and spans, the log-probabilities of each span's tokens."""
    if isinstance(model, Scorer):
        examples = [{"input_ids": ids, "labels": [IGNORE] * span.start + ids[span.start :]} for ids, span, *_ in rows]
        pairs = zip(model(model.forward.module, examples), rows, strict=True)
        return [
            [own[span.start - spans[0].start : span.stop - spans[0].start] for span in spans]
            for own, (_, *spans) in pairs
        ]
    device = next(model.parameters()).device
    inputs = pad_inputs([ids for ids, *_ in rows])
    inputs["labels"] = pad([[IGNORE] * span.start + ids[span.start :] for ids, span, *_ in rows], IGNORE)
    with torch.no_grad():
        found = model(**{name: value.to(device) for name, value in inputs.items()}, fused_lm_head=True).log_probs
    return [[found[at, span.start - 1 : span.stop - 1].float() for span in row[1:]] for at, row in enumerate(rows)]


@dataclass
class RltArguments(GrpoArguments):
    loss_type: str = "grpo"
    temperature: float = 0.7
    beta: float = 0.04
    use_bias_correction_kl: bool = False
    ref_model_mixup_alpha: float = 0.9
    ref_model_sync_steps: int = 32


class RltTrainer(GrpoTrainer):
    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if not (name := config.trainer.options.get("student")):
            raise UserError("method=rlt needs trainer.student: the frozen model that the explanations should help.")
        if "student" in (config.trainer.options.get("rewards") or {}):
            raise UserError("trainer.rewards.student: rlt's own reward has that name. Choose another.")
        check_weights(name)
        as_student = config.model.model_copy(update={"name": name, "revision": None, "chat_template": None})
        try:
            student = load_tokenizer(as_student).tokenizer
        except UserError as error:
            raise UserError(f"trainer.student: {str(error).removeprefix('model.name: ')}") from error
        if student.get_vocab() != load_tokenizer(config.model, config.tokenizer).tokenizer.get_vocab():
            raise UserError(f"trainer.student: {name} has another vocabulary than the teacher. They must share one.")

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        return replace(super().memory_use(config, args), other_models=(config.trainer.options["student"],))

    def __init__(
        self,
        *,
        run_config: Config,
        load_initial: Any,
        data: Any,
        args: Any,
        student: str | None = None,
        solution_min_weight: NonNegativeFloat = 0.01,
        kl_weight: NonNegativeFloat = 3.0,
        kl_max_weight: NonNegativeFloat = 0.03,
        missing_tag_penalty: NonNegativeFloat = 1.0,
        **kwargs: Any,
    ) -> None:
        if "sync_ref_model" not in run_config.args:  # An adapter has no reference weights to move.
            args.sync_ref_model = bool(args.beta) and run_config.peft.name == "none"
        super().__init__(run_config=run_config, load_initial=load_initial, data=data, args=args, **kwargs)
        self.score = StudentReward(
            data.encoder.layouts, solution_min_weight, kl_weight, kl_max_weight, missing_tag_penalty
        )
        dtype = torch.bfloat16 if args.bf16 else torch.float32
        settings = ModelConfig(trust_remote_code=run_config.model.trust_remote_code)
        frozen = load_saved(str(student), CausalLm(), settings, dtype=dtype, device_map=device_map(args))
        self.student = prepare_frozen(merged(frozen), self)
        self.reward_func_names[-1] = "student"

    @cached_property
    def _packed_student(self) -> tuple[Scorer, FastLayers] | None:
        if self.scorer is None:
            return None
        student = self.accelerator.unwrap_model(self.student)
        is_low, limits = has_low_precision(student, self.args), replace(self.scorer.limits)
        limits.rope_boundary = rope_boundary(student)
        limits.alone_from = limits.rope_boundary + 1
        forward = probe(student, Forward(student, self.args.device), True, limits.trunks, is_low)[0]
        scorer = Scorer.of(forward, limits, self.temperature)
        return (scorer, checked_layers(student)) if scorer else None

    def own_reward(self, example: list[Example], completions: list[str], **kwargs: Any) -> list[float]:  # type: ignore[override]
        """Every rank has equally many completions, so sharded models make equally many passes."""
        size = self.args.per_device_train_batch_size
        with without_dropout(self.model), self.accelerator.autocast():
            if self._packed_student:
                student, layers = self._packed_student
                with self.fast_layers.in_use(), layers.in_use():
                    return self.score(self.scorer, student, example, completions)
            parts = (slice(at, at + size) for at in range(0, len(completions), size))
            return [each for at in parts for each in self.score(self.model, self.student, example[at], completions[at])]
