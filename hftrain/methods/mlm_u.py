"""MLM-U: masked language modelling in which each sequence draws its own rate from Uniform(0, 1)."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.loader import Step
from hftrain.batching.trainer import MicroBatch, StepTrainer
from hftrain.data.encoder import IDS, Encoder
from hftrain.data.padding import pad_examples
from hftrain.errors import UserError
from hftrain.records import IGNORE, BadRow, Example, Record
from hftrain.rows.hints import column_hint
from hftrain.rows.unused import is_labelled_false


class MlmEncoder(Encoder):
    """`labels` marks the tokens that may be hidden: a document's text, or the answer that follows a prompt."""

    schema = pa.schema({"input_ids": IDS, "token_type_ids": IDS, "labels": IDS})
    prediction_columns = ("prediction", "score")

    def settings(self) -> Any:
        return None

    def encode(self, record: Record) -> list[Example]:
        if self.tokenizer.mask_token_id is None:
            raise UserError("method=mlm_u needs a tokenizer with a mask token, as BERT and RoBERTa have.")
        last = record.last_turn
        if last.get("off"):
            raise BadRow("method=mlm_u trains whole answers, but this one has a part turned off.")
        if last.get("role") == "assistant" and not last.get("weight", 1):
            self.counts["dropped_turned_off"] += 1
            return []
        if record.messages is not None and is_labelled_false(record):
            self.counts["dropped_labelled_false"] += 1
            return []
        record.leave_all_but_words()
        record.leave_parts("rejected", *(["label", "system"] if record.text is not None else []))
        pieces = self._given(record) if record.input_ids is not None else self._tokenized(record)
        examples = [piece | {"labels": [IGNORE, *piece["labels"][1:]]} for piece in pieces]
        useful = [example for example in examples if set(example["labels"]) != {IGNORE}]
        if examples and not useful:
            self.counts["dropped_nothing_to_learn"] += 1
        return useful

    def inputs(self, record: Record) -> list[Example]:
        """The text, or the prompt and its answer, with the mask tokens that the user typed, or else one at the end."""
        mask, (prompt, answer) = self.tokenizer.mask_token, record.prompt_and_reference()
        if record.text is not None:
            texts = ["\n\n".join(filter(None, [record.text, record.text_pair]))]
        else:
            texts = ["\n\n".join(turn["content"] for turn in prompt), answer if answer and mask in answer else ""]
        if not texts[0].strip():
            raise BadRow(f"method=mlm_u needs a text with a {mask}. {column_hint(record.columns, ('text',))}")
        if mask not in "".join(texts):
            self.counts[f"with no {mask}, so one is added at the end"] += 1
            texts[-1] = f"{texts[-1]} {mask}".lstrip()
        tokens = self.tokenizer(*texts, verbose=False)
        if (
            self.apply_overflow(length := len(tokens["input_ids"]), prompt=length) == "drop"
        ):  # A cut could lose the mask.
            return []
        return [{"input_ids": tokens["input_ids"], "token_type_ids": tokens.get("token_type_ids", [])}]

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        """The likeliest token for each mask, and the product of their probabilities."""
        masks = np.flatnonzero(np.equal(inputs[0]["input_ids"], self.tokenizer.mask_token_id))
        chances, ids = outputs[0]["logits"][masks].float().softmax(-1).max(-1)
        words = [self.tokenizer.decode([token]) for token in ids.tolist()]
        return {"prediction": words if len(words) > 1 else words[0], "score": chances.prod().item()}

    def _given(self, record: Record) -> list[Example]:
        ids, labels, limit = record.input_ids or [], record.labels or [], self.max_length
        if self.apply_overflow(len(ids)) == "drop":
            return []
        return [{"input_ids": ids[:limit], "token_type_ids": [], "labels": labels[:limit]}]

    def _tokenized(self, record: Record) -> list[Example]:
        if record.text is not None:
            texts = ["\n\n".join(filter(None, [record.text, record.text_pair]))]
        else:
            prompt, answer = record.prompt_and_reference()
            if answer is None:
                hint = column_hint(record.columns, ("text",))
                raise BadRow(f"method=mlm_u needs a text, or a prompt and a completion. {hint}")
            texts = ["\n\n".join(turn["content"] for turn in prompt), answer]
        options: dict[str, Any] = {"split_special_tokens": self.escaping.enabled, "verbose": False}
        batch = [[text] for text in texts]
        tokens = self.tokenizer(*batch, **options)
        if (outcome := self.apply_overflow(len(tokens["input_ids"][0]), may_split=len(texts) == 1)) == "drop":
            return []
        if outcome != "fits":
            options |= {
                "truncation": True,
                "max_length": self.max_length,
                "return_overflowing_tokens": outcome == "split",
            }
            tokens = self.tokenizer(*batch, **options)
        return [
            {
                "input_ids": ids,
                "token_type_ids": tokens["token_type_ids"][piece] if "token_type_ids" in tokens else [],
                "labels": np.where(np.equal(tokens.sequence_ids(piece), len(texts) - 1), ids, IGNORE).tolist(),
            }
            for piece, ids in enumerate(tokens["input_ids"])
        ]


def hide(example: Example, mask_token_id: int, rate: float | None, rng: np.random.Generator) -> Example:
    """The example with some eligible tokens masked, and labels for those alone."""
    labels = np.asarray(example["labels"])
    hidden = (labels != IGNORE) & (rng.random(len(labels)) < (rng.random() if rate is None else rate))
    return example | {
        "input_ids": np.where(hidden, mask_token_id, example["input_ids"]).tolist(),
        "labels": np.where(hidden, labels, IGNORE).tolist(),
    }


class MlmTrainer(StepTrainer):
    def __init__(
        self, *, rate: Annotated[float, Field(gt=0, le=1)] | None = None, scale_loss: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(
            data_collator=partial(pad_examples, pad_token_id=kwargs["processing_class"].pad_token_id), **kwargs
        )
        self.rate, self.scale_loss = rate, scale_loss

    def training_step(self, model: nn.Module, inputs: Step, num_items_in_batch: Any = None) -> Tensor:
        """The masks follow from the step and the place in it, so every rank draws the same ones."""
        step = self.state.global_step
        return super().training_step(
            model, {"examples": [self._hide(example, step, at) for at, example in enumerate(inputs["examples"])]}
        )

    def eval_chunks(self, dataset: Any) -> Iterator[list[Example]]:
        """A held-out example always has the same mask, so that evaluations can be compared."""
        for examples in super().eval_chunks(dataset):
            yield [self._hide(example, zlib.crc32(np.array(example["input_ids"]).tobytes())) for example in examples]

    def _hide(self, example: Example, *key: int) -> Example:
        rng = np.random.default_rng([self.args.seed, *key])
        return hide(example, self.processing_class.mask_token_id, self.rate, rng)

    def count(self, examples: Sequence[Example]) -> int:
        if self.scale_loss:
            return len(examples)
        return sum(len(example["labels"]) - example["labels"].count(IGNORE) for example in examples)

    def summed_loss(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        inputs = dict(batch.inputs)
        labels = inputs.pop("labels")
        hidden = (labels != IGNORE) & bool(batch.size)
        losses = functional.cross_entropy(model(**inputs)["logits"][hidden].float(), labels[hidden], reduction="none")
        if self.scale_loss:
            losses = losses / hidden.sum(1, keepdim=True).expand_as(hidden)[hidden]
        if batch.size and not model.training:
            self.note_losses(np.asarray(batch.indices)[hidden.nonzero()[:, 0].cpu().numpy()], losses)
        return losses.sum()
