"""Supervised fine-tuning: the mean next-token loss over a step's supervised tokens, on the fast path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hftrain.batching.trainer import StepTrainer
from hftrain.chat.escaping import Escaper
from hftrain.chat.tokens import Marked, Tokens, own_prefix
from hftrain.config.schema import Config
from hftrain.config.targets import locate
from hftrain.data.encoder import Encoder
from hftrain.devices.engine import is_sharded
from hftrain.errors import UserError
from hftrain.models.load import load_model_config
from hftrain.models.vision_language import sees_pictures
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import FILLER, Batch, PackedRow, count_targets, pack_row, pad_batch, to_items
from hftrain.packed.packing import pack, padded_groups, split_by_rank
from hftrain.packed.probe import choose_forward
from hftrain.records import IGNORE, TURNED_OFF, BadRow, Example, Message, Record
from hftrain.rows.hints import column_hint, override
from hftrain.rows.unused import is_labelled_false
from hftrain.traits import StartingPoint

# The kind of model, the encoder and the Trainer.
_TOKENS_OF_A_LABEL = 16
_FOR_TEXT = ("causal_lm", "SftEncoder", "SftTrainer")
_FOR_PICTURES = ("vision_language", "VisionEncoder", "VisionTrainer")


class SftEncoder(Encoder):
    """Examples from chats, from documents, and from rows that are already tokens."""

    def settings(self) -> Any:
        return self.config.method.name

    def encode(self, record: Record) -> list[Example]:
        (result,) = self.encode_batch([record])
        if isinstance(result, BadRow):
            raise result
        return result

    def encode_batch(self, records: list[Record]) -> list[list[Example] | BadRow]:
        marked: list[list[Marked] | BadRow | None] = []
        for record in records:
            try:
                marked.append(self.mark(record))
            except BadRow as cause:
                marked.append(cause)
        chats = iter(self.tokenize([text for texts in marked if isinstance(texts, list) for text in texts]))
        documents = iter(self.documents([r for r, texts in zip(records, marked, strict=True) if texts is None]))

        results: list[list[Example] | BadRow] = []
        for texts in marked:
            if isinstance(texts, BadRow):
                results.append(texts)
            else:
                sequences = [next(documents)] if texts is None else list(islice(chats, len(texts)))
                results.append(self.examples(sequences, is_chat=texts is not None))
        if any(isinstance(texts, list) for texts in marked):
            self.stop_token_ids.update(self.tokenizer.convert_tokens_to_ids(list(self.masker.stops)))
        return results

    def mark(self, record: Record) -> list[Marked] | None:
        """The record's text with its answers marked, or None if it is a document or tokens."""
        messages = self._chat(record)
        if messages is None:
            record.leave_parts("label", "system")
            return None
        answers = [turn for turn in messages if turn["role"] == "assistant"]
        if not any(turn.get("weight", 1) or turn["weight"] is TURNED_OFF for turn in answers):
            known = {part: spec for part, spec in record.parts.items() if part == "prompt"}
            hint = column_hint(record.columns, ("prompt", "completion"), known, record.parts.get("image"))
            raise BadRow(f"it has no answer to train on. {hint}")
        if "completion" not in record.parts and "prompt" in record.parts and not (record.chosen or record.values):
            raise BadRow(
                "it has a prompt but no completion. If the prompt is a whole chat, with its answers, set "
                f"{override('messages', record.parts['prompt'])}"
            )
        if record.messages is not None and is_labelled_false(record):
            self.counts["dropped_labelled_false"] += 1
            return []
        if self.config.data.train_on == "last_answer":
            messages = [t | {"weight": 0} if t["role"] == "assistant" and t is not answers[-1] else t for t in messages]
        texts = self.masker.of(record).mark(messages, record.tools, self.config.data.train_on == "everything")
        if not texts:
            self.counts["dropped_turned_off"] += 1
        return texts

    def _chat(self, record: Record) -> list[Message] | None:
        if record.values:
            return self.chat(record)
        if record.messages is not None:
            if record.chosen:
                self.counts["chosen_only"] += 1
            return record.messages + (record.chosen or [])
        if record.label is None or record.is_document:
            return None
        self.counts["label_as_answer"] += 1
        if isinstance(record.columns.copy().get(record.parts.get("label", "")), dict | list):
            record.notes.add("written_as_json")
        prompt, label = record.prompt_and_reference()
        return [*prompt, {"role": "assistant", "content": label or ""}]

    @cached_property
    def _escape(self) -> Escaper:
        return Escaper(self.tokenizer, self.escaping, self.counts)

    def documents(self, records: list[Record]) -> list[Tokens | BadRow]:
        if not records:
            return []
        start, eos = own_prefix(self.tokenizer), self.tokenizer.eos_token_id
        texts = ["\n\n".join(filter(None, [record.text, record.text_pair])) for record in records]
        results: list[Tokens | BadRow] = []
        for record, text, ids in zip(records, texts, self.tokenize.plain(list(map(self._trim, texts))), strict=True):
            if record.input_ids is not None and record.labels is not None:
                results.append((record.input_ids, record.labels))
            elif text.strip():
                ids = start + ids + ([] if eos is None else [eos])
                results.append((ids, [IGNORE] * len(start) + ids[len(start) :]))
                self.stop_token_ids.update([] if eos is None else [eos])
            else:
                results.append(([], []))
        return results

    def _trim(self, text: str) -> str:
        """Without the BOS and EOS that users often add by hand, so that neither is doubled."""
        text = text.removesuffix(self._ends[1])
        return self._escape(text.removeprefix(self._ends[0]))

    @cached_property
    def _ends(self) -> tuple[str, str]:
        return self.tokenizer.bos_token if own_prefix(self.tokenizer) else "", self.tokenizer.eos_token or ""

    def examples(self, sequences: list[Tokens | BadRow], is_chat: bool) -> list[Example] | BadRow:
        examples = []
        for sequence in sequences:
            if isinstance(sequence, BadRow):
                return sequence
            ids, labels = sequence
            if not teaches(labels):
                self.counts["dropped_nothing_to_learn"] += 1
            elif len(ids) <= self.max_length or not teaches(labels[self.max_length - 1 :]):
                examples.append({"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]})
            else:
                try:
                    examples += self._shorten(ids, labels, is_chat)
                except BadRow as cause:
                    return cause
        return examples

    def _shorten(self, ids: list[int], labels: list[int], is_chat: bool) -> list[Example]:
        limit = self.max_length
        may_split = self.config.data.overflow == "split" or (not is_chat and IGNORE not in labels[1:])
        outcome = self.apply_overflow(len(ids), 0 if teaches(labels[:limit]) else limit, may_split)
        if outcome == "drop":
            return []
        if outcome == "split":
            # A piece starts with the last token of the one before, so every token is predicted exactly once.
            pieces = [
                {
                    "input_ids": ids[at : at + limit],
                    "labels": [IGNORE if at else labels[0], *labels[at + 1 : at + limit]],
                }
                for at in range(0, len(ids) - 1, limit - 1)
            ]
            return [piece for piece in pieces if teaches(piece["labels"])]
        if labels[limit - 1] != IGNORE and labels[limit] != IGNORE:
            self.counts["lost_stop_token"] += 1
        return [{"input_ids": ids[:limit], "labels": labels[:limit]}]

    def claim(self, example: Example) -> tuple[Any, Any] | None:
        """Only a short answer, such as a label. A long one can be put in many ways."""
        labels = example["labels"]
        if not 0 < len(labels) - labels.count(IGNORE) <= _TOKENS_OF_A_LABEL:
            return None
        start = next(at for at, label in enumerate(labels) if label != IGNORE)
        pictures = self.example_identity(example).get("pictures")
        return ([example["input_ids"][:start], pictures], labels[start:]) if start > 1 else None


def teaches(labels: list[int]) -> bool:
    """Whether any token is predicted. The first never is."""
    return labels[1:].count(IGNORE) < len(labels) - 1


class SftTrainer(StepTrainer):
    starting_point = StartingPoint(rate=1e-4, epochs=3)
    packs = evaluation_repeats = True
    forward: Forward

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.args.label_smoothing_factor:
            method = self.run_config.method.name
            raise UserError(f"args.label_smoothing_factor is not supported by method={method}. Remove it.")

    @classmethod
    def fit_config(cls, config: Config) -> None:
        """A method that has classes or columns of its own keeps them, and takes the model for a causal one."""
        method, model, trainer = config.method, config.model, config.trainer
        chosen = (method.model, locate(method.encoder, "method.encoder").__qualname__, cls.__qualname__)
        is_ours = method.encoder.startswith("hftrain.") and trainer.target.startswith("hftrain.")
        if not is_ours or method.columns != "chats" or chosen not in (_FOR_TEXT, _FOR_PICTURES):
            return
        can_see = model.name and not (model.target or config.dataset or config.tokenizer)
        wanted = _FOR_PICTURES if can_see and sees_pictures(model, load_model_config(model)) else _FOR_TEXT
        if wanted != chosen:
            module = __name__ if wanted == _FOR_TEXT else "hftrain.methods.vision_sft"
            method.model, method.encoder, trainer.target = wanted[0], *(f"{module}.{name}" for name in wanted[1:])

    def prepare(self) -> None:
        super().prepare()
        # A trunk's graph outlives its pass, which sharding engines and reentrant checkpointing do not allow.
        reentrant = (self.args.activation_checkpointing_kwargs or {}).get("use_reentrant")
        self.limits.trunks = not (is_sharded() or reentrant)
        self.forward = choose_forward(self, self.run_config.packing.enabled, self.limits)

    @contextmanager
    def passes(self) -> Iterator[None]:
        with super().passes(), self.forward.attention():
            yield

    def count(self, examples: Sequence[Example]) -> int:
        return count_targets(examples)

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        items = to_items(examples, self.limits.rope_boundary)
        if self.forward.kernel:
            return [pack(share, self.limits) for share in split_by_rank(items, self.args.world_size)]
        shares = padded_groups([len(item.ids) for item in items], self.limits, self.args.world_size)
        return [[pad_batch([items[index] for index in group]) for group in share] for share in shares]

    def collate(self, examples: Sequence[Example], part: Batch | None) -> Batch:
        return part or (pack_row if self.forward.kernel else pad_batch)([FILLER])

    def summed_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        losses, owners = self.target_losses(model, batch)
        self.note_losses(owners, losses)
        return losses.sum()

    def target_losses(self, model: nn.Module, batch: Batch) -> tuple[Tensor, np.ndarray]:
        """Losses, and the example of each. A trunk runs before its first row, and its losses count with its last."""
        if not isinstance(batch, PackedRow) or batch.trunk is None:
            return self.forward.losses(model, batch), batch.owners
        trunk = batch.trunk
        assert trunk.states is not None
        if not trunk.states:
            trunk.states["losses"] = self.forward.losses(model, trunk)
        losses = self.forward.losses(model, batch)
        if not batch.ends_trunk:
            return losses, batch.owners
        return torch.cat([trunk.states.pop("losses"), losses]), np.concatenate([trunk.owners, batch.owners])
