"""KTO: learn from single answers that are marked good or bad. TRL's trainer does the work."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hftrain.chat.tokens import Tokens
from hftrain.console import log
from hftrain.data.answers import AnswerEncoder, answered
from hftrain.data.encoder import IDS
from hftrain.headline import Headline
from hftrain.records import BadRow, Example, Record
from hftrain.rows.cells import yes_or_no
from hftrain.with_trl import TrlDefaults, WithReference, trl


class KtoEncoder(AnswerEncoder):
    """A preference pair gives two examples."""

    schema = pa.schema({"prompt_ids": IDS, "completion_ids": IDS, "label": pa.bool_()})

    def encode(self, record: Record) -> list[Example]:
        prompt = record.messages or []
        if record.chosen and record.rejected:
            answers = [(record.chosen, True), (record.rejected, False)]
        elif not (record.label and prompt and prompt[-1]["role"] == "assistant"):
            what = "a prompt, a completion and a true or false label, or else a chosen and a rejected answer"
            raise self.needs(record, what, "prompt", "completion", "label")
        elif (label := yes_or_no(record.label)) is None:
            raise BadRow(f"method=kto needs a label that is true or false (or 1, 0, yes, no), not '{record.label}'.")
        else:
            prompt, answers = prompt[:-1], [(prompt[-1:], label)]
        return [
            {"prompt_ids": parts[0], "completion_ids": parts[1], "label": label}
            for answer, label in answers
            if not self.is_turned_off(answer) and (parts := self.prompt_and_answers(record, prompt, answer))
        ]

    def sequences(self, example: Example) -> list[Tokens]:
        return [answered(example["prompt_ids"], example["completion_ids"])]


@dataclass
class KtoArguments(TrlDefaults, trl.KTOConfig):
    max_length: int | None = None


class KtoTrainer(WithReference, trl.KTOTrainer):
    loss_depends_on_batch = evaluation_repeats = True

    def __init__(self, *, run_config: Any, load_initial: Any, data: Any, args: Any, **kwargs: Any) -> None:
        # The examples fit already. This cuts only a prompt that is joined to another example's answer.
        args.max_length = data.summary.get("max_length")
        super().__init__(run_config=run_config, load_initial=load_initial, args=args, **kwargs)

    def _prepare_dataset(self, dataset: Any, tokenizer: Any, args: Any, name: str) -> Any:  # type: ignore[override]
        """TRL reads the examples in order, and estimates the KL term from each prompt with its neighbour's answer."""
        if name == "train":
            _warn_if_unbalanced(list(dataset["label"]), args)
            dataset = dataset.shuffle(args.seed, keep_in_memory=True) if self.run_config.data.shuffle else dataset
        if not self.calculate_KL:
            return dataset
        return dataset.map(
            lambda answers: {"KL_completion_ids": answers[-1:] + answers[:-1]},
            input_columns="completion_ids",
            batched=True,
            batch_size=args.per_device_train_batch_size,
            keep_in_memory=True,
        )

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        """TRL keeps no single losses. Each is between 0 and its weight, which bounds their variance."""
        loss, most = scores.get("eval_loss", 0.0), max(self.args.desirable_weight, self.args.undesirable_weight)
        return Headline("loss", False, held_out, standard_error=(max(loss * (most - loss), 0) / held_out) ** 0.5)


def _warn_if_unbalanced(labels: list[bool], args: Any) -> None:
    good, bad = labels.count(True), labels.count(False)
    if not 0.5 * bad * args.undesirable_weight <= good * args.desirable_weight <= 2 * bad * args.undesirable_weight:
        log.warning(
            "There are %d good answers and %d bad ones. Set args.desirable_weight or args.undesirable_weight so that "
            "the two kinds weigh about the same.",
            *(good, bad),
        )
