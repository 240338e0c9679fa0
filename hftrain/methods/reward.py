"""A reward model: one score for a chat, higher for the chosen answer. TRL's trainer does the work."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from hftrain.chat.tokens import Tokens
from hftrain.config.schema import Config
from hftrain.data.answers import PairEncoder, answered
from hftrain.data.encoder import IDS
from hftrain.errors import UserError
from hftrain.pair_margins import KeepsMargins
from hftrain.records import Example, Message, Record
from hftrain.with_trl import TrlDefaults, trl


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


class RewardTrainer(KeepsMargins, trl.RewardTrainer):
    evaluation_repeats = True
    has_reference = False
    logged_share, logged_margin = "accuracy", "margin"

    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        if config.args.get("train_sampling_strategy") == "group_by_length":
            raise UserError("method=reward cannot group pairs by length. Remove args.train_sampling_strategy.")

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        chosen, rejected = outputs.logits.flatten().chunk(2)
        self.note_margins(chosen - rejected)
        return (loss, outputs) if return_outputs else loss
