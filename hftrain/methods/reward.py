"""A reward model: one score for a chat, higher for the chosen answer. TRL's trainer does the work."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import logsigmoid
from transformers.trainer_utils import has_length

from hftrain.batching.row_losses import RowLosses
from hftrain.chat.tokens import Tokens
from hftrain.config.schema import Config
from hftrain.data.answers import PairEncoder, answered
from hftrain.data.encoder import IDS
from hftrain.errors import UserError
from hftrain.headline import Baseline, Headline
from hftrain.records import Example, Message, Record
from hftrain.with_trl import TrlDefaults, TrlMethod, trl


class RewardEncoder(PairEncoder):
    """Each side is the whole chat as its template writes it; without a template, its turns between blank lines."""

    schema = pa.schema({"chosen_ids": IDS, "rejected_ids": IDS})

    @property
    def model_settings(self) -> dict[str, Any]:  # type: ignore[override]
        return {"id2label": {0: "reward"}, "label2id": {"reward": 0}, "pad_token_id": self.tokenizer.pad_token_id}

    def pair(self, record: Record, prompt: list[Message], *answers: list[Message]) -> list[list[int]]:
        sides = [self._whole(record, prompt, answer) for answer in answers]
        if self.apply_overflow(max(map(len, sides))) == "drop":
            return []
        return [ids[: self.max_length] for ids in sides]

    def inputs(self, record: Record) -> list[Example]:
        """A chat that ends with the answer to score, both sides of a preference pair, or a text."""
        chat = record.messages or []
        if record.text and record.text.strip():
            return self.tokenize_text(*filter(None, [record.text, record.text_pair]))
        if record.chosen and record.rejected:
            sides = self.pair(record, chat, record.chosen, record.rejected)
        elif chat and chat[-1]["role"] == "assistant":
            sides = self.pair(record, chat[:-1], chat[-1:])
        else:
            raise self.needs(record, "a prompt and an answer to score", "prompt", "completion")
        return [{"input_ids": ids} for ids in sides]

    def predict(self, record: Record, inputs: list[Example], outputs: list[dict[str, Any]]) -> dict[str, Any]:
        rewards = [output["logits"][0].item() for output in outputs]
        return {"prediction": rewards if len(rewards) > 1 else rewards[0]}

    def _whole(self, record: Record, prompt: list[Message], answer: list[Message]) -> list[int]:
        if self.tokenizer.chat_template:
            return self.chat_tokens(record, prompt, answer)[0]
        record.leave_all_but_words()
        text = "\n\n".join(turn["content"] for turn in prompt + answer)
        return self.tokenizer(text, split_special_tokens=self.escaping.enabled, verbose=False)["input_ids"]

    def sequences(self, example: Example) -> list[Tokens]:
        return [answered(example[side], []) for side in self.schema.names]


@dataclass
class RewardArguments(TrlDefaults, trl.RewardConfig):
    max_length: int | None = None


@dataclass
class _Numbered:
    """The loader shuffles, so each example carries its number."""

    examples: Any

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index] | {"row": index}


def _with_rows(collate: Callable[[list[Example]], Any], examples: list[Example]) -> Any:
    return collate(examples) | {"rows": torch.tensor([example["row"] for example in examples])}


class RewardTrainer(TrlMethod, trl.RewardTrainer):
    evaluation_repeats = True
    has_reference = False

    def __init__(self, *, run_config: Config, **kwargs: Any) -> None:
        super().__init__(run_config=run_config, **kwargs)
        self.row_losses = RowLosses(len(self.train_dataset) if has_length(self.train_dataset) else 0)
        self.add_callback(self.row_losses)

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if config.args.get("train_sampling_strategy") == "group_by_length":
            raise UserError("method=reward cannot group pairs by length. Remove args.train_sampling_strategy.")

    def get_train_dataloader(self) -> Any:
        if not self.row_losses.fingerprint:
            return super().get_train_dataloader()
        numbered = _Numbered(self.train_dataset)
        return self._get_dataloader(numbered, "Training", self._train_batch_size, self._get_train_sampler, True)

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        collate = super()._get_collator_with_removed_columns(data_collator, description)
        return partial(_with_rows, collate) if description == "Training" and self.row_losses.fingerprint else collate

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        rows = inputs.pop("rows", None)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if rows is not None:
            chosen, rejected = outputs.logits.detach().float().flatten().chunk(2)
            each = np.arange(len(rows))
            self.row_losses.add(rows.cpu().numpy(), np.ones_like(each), each, -logsigmoid(chosen - rejected))
        return (loss, outputs) if return_outputs else loss

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        return Headline("accuracy", True, held_out, is_share=True, baseline=Baseline("tossing a coin", 0.5))
