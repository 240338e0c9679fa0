"""Examples and prompts from chats with pictures. An example names its pictures, which are decoded for its pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from hftrain.chat.prompts import Prompts
from hftrain.chat.tokens import Marked, Tokens
from hftrain.data.encoder import IDS
from hftrain.data.media_encoder import FILE_COLUMNS
from hftrain.data.picture_processor import PictureProcessor
from hftrain.errors import UserError
from hftrain.generation.with_pictures import PicturePrompt
from hftrain.media.stored import Stored, bytes_of, without_place
from hftrain.methods.sft import SftEncoder, teaches
from hftrain.methods.vision_sft.picture_tokens import Picture, PictureTokens
from hftrain.models.load import load_model_config
from hftrain.models.vision_language import picture_token_id, processor_files
from hftrain.records import IGNORE, BadRow, Example, MediaFile, Message, Record, pictures_in

_PICTURE = pa.struct(FILE_COLUMNS | {"start": pa.int32(), "stop": pa.int32()})


class VisionEncoder(SftEncoder):
    schema = pa.schema({"input_ids": IDS, "labels": IDS, "pictures": pa.list_(_PICTURE), "subject": pa.string()})
    """`subject` is the digest of the first picture, by which a shuffle keeps its rows together."""

    @cached_property
    def processor(self) -> PictureProcessor:
        return PictureProcessor(self.model_source)

    @cached_property
    def picture_tokens(self) -> PictureTokens:
        token = picture_token_id(load_model_config(self.model_source))
        return PictureTokens(self.processor, self.tokenizer, token or 0)

    @cached_property
    def prompter(self) -> Prompts:
        if not self.tokenizer.chat_template:
            return super().prompter
        parts = (self.tokenizer, self.tokenize, self.masker, self.masker.escape, self.config.data.system)
        return _PicturePrompts(*parts, self.processor, self)

    def settings(self) -> Any:
        if self.model_source.processor_config:
            _ = self.processor.own  # A misspelt setting is refused, even if no row has a picture.
        return [super().settings(), processor_files(self.model_source)]

    def encode_batch(self, records: list[Record]) -> list[list[Example] | BadRow]:
        results: list[list[Example] | BadRow] = []
        for record in records:
            try:
                results.append(self._encode(record))
            except BadRow as cause:
                results.append(cause)
        return results

    def example_identity(self, example: Example) -> Example:
        return example | {"pictures": list(map(without_place, example["pictures"]))}

    def describe(self, example: Example) -> dict[str, Any]:
        shown = super().describe({name: example[name] for name in ("input_ids", "labels")})
        files = [picture["path"] or picture["file"] or "(in its row)" for picture in example["pictures"]]
        sizes = [
            f"{file} ({each['stop'] - each['start']:,} tokens)"
            for file, each in zip(files, example["pictures"], strict=True)
        ]
        return shown | {"images": files} | ({"pictures": ", ".join(sizes)} if files else {})

    def readable(self, example: Example) -> Example:
        ids, labels = list(example["input_ids"]), list(example["labels"])
        for picture in reversed(example["pictures"]):
            token = self.tokenizer.convert_tokens_to_ids(self.processor.own.image_token)
            place = slice(picture["start"], picture["stop"])
            ids[place], labels[place] = [token], [IGNORE]
        return example | {"input_ids": ids, "labels": labels}

    def preview(self, example: Example) -> str | None:
        if not example["pictures"]:
            return None
        from hftrain.media.pictures import thumbnail_url

        return thumbnail_url(*map(bytes_of, example["pictures"]))

    def pictures_of(self, messages: list[Message]) -> list[Picture]:
        files = pictures_in(messages)
        if files and (problem := self._unlike_the_processor(1)):
            raise UserError(
                f"hftrain cannot give pictures to {self.model_source.name}: {problem}\n"
                "docs/tasks/vision_language.md lists the families that work."
            )
        if len(files) > 1 and self._unlike_the_processor(2):
            raise BadRow("it has several pictures, but hftrain can give this model only one in a chat. Split the row.")
        return self.picture_tokens.examined(files)

    def _encode(self, record: Record) -> list[Example]:
        texts = self.mark(record)
        if texts is None:
            (tokens,) = self.documents([record])
            return self._with_pictures(tokens, [], is_chat=False)
        self.stop_token_ids.update(self.tokenizer.convert_tokens_to_ids(list(self.masker.stops)))
        turns, examples = record.messages or [], []
        answers = [at for at, turn in enumerate(turns) if turn["role"] == "assistant" and turn.get("weight", 1)]
        pictures = self.pictures_of(turns if record.chosen or not answers else turns[: answers[-1]])
        for marked in texts:
            text, shown = self.picture_tokens.written_out(marked, pictures, has_all=marked is texts[-1])
            (tokens,) = self.tokenize([text])
            if not isinstance(tokens, BadRow):
                opening = self.picture_tokens.opening(text.text)
                tokens = opening + tokens[0], [IGNORE] * len(opening) + tokens[1]
            examples += self._with_pictures(tokens, shown, is_chat=True)
        return examples

    def _with_pictures(self, tokens: Tokens | BadRow, pictures: list[Picture], is_chat: bool) -> list[Example]:
        if isinstance(tokens, BadRow):
            raise tokens
        ids, labels = tokens
        placed = self.picture_tokens.placed(ids, pictures)
        for picture in placed:
            labels[picture["start"] : picture["stop"]] = [IGNORE] * (picture["stop"] - picture["start"])
        if placed and len(ids) > self.max_length:
            ids, labels = self._cut(ids, labels, placed)
            if not ids:
                return []
        examples = self.examples([(ids, labels)], is_chat)
        if isinstance(examples, BadRow):
            raise examples
        placed = [picture for picture in placed if picture["stop"] <= len(ids)]
        return [
            example | {"pictures": placed, "subject": placed[0]["content"] if placed else ""} for example in examples
        ]

    def _cut(self, ids: list[int], labels: list[int], placed: list[Stored]) -> Tokens:
        """Never inside a picture, and never into pieces, of which the later ones would lack it. Empty if dropped."""
        limit = self.max_length
        end = next((picture["start"] for picture in placed if picture["start"] < limit < picture["stop"]), limit)
        if teaches(labels[limit - 1 :]):
            if self.apply_overflow(len(ids), 0 if teaches(labels[:end]) else limit) == "drop":
                return [], []
            if IGNORE not in labels[end - 1 : end + 1]:
                self.counts["lost_stop_token"] += 1
        return ids[:end], labels[:end]

    @cached_property
    def _problems(self) -> dict[int, str]:
        return {}

    def _unlike_the_processor(self, count: int) -> str:
        if count not in self._problems:
            self._problems[count] = ""  # The comparison makes a prompt too.
            self._problems[count] = self._compare_with_the_processor(count)
        return self._problems[count]

    def _compare_with_the_processor(self, count: int) -> str:
        """Users will have the processor make their prompts, so for so many pictures it must give what is trained."""
        from hftrain.media.pictures import decode_picture, sample_picture

        data, own = sample_picture(), self.processor.own
        words: Any = {"type": "text", "text": "What is this?"}
        turn: Message = {"role": "user", "content": words["text"]}
        shown: Any = {"type": "image", "source": MediaFile("", data=data)}
        turn["parts"] = [*[shown] * count, words]
        chat = [{"role": "user", "content": [*[{"type": "image", "image": decode_picture(data)}] * count, words]}]
        options = {"tokenize": True, "return_dict": True, "add_generation_prompt": True}
        try:
            prompt: Any = self.prompter.encode([turn])
            inputs = self.processor.inputs([(prompt, prompt.pictures)])
            expected = own.apply_chat_template(chat, self.tokenizer.chat_template, **options)
            found = {name: values.tolist() for name, values in inputs.by_token.items()} | {"input_ids": [prompt]}
            by_token = [name for name in expected if name.endswith(("_ids", "cross_attention_mask"))]
            by_token = [name for name in by_token if name in found or len(expected[name][0]) == len(prompt)]
            differing = [name for name in by_token if found.get(name) != [list(expected[name][0])]]
        except BadRow as cause:
            return str(cause)
        except (KeyError, IndexError, ValueError, TypeError, AttributeError) as error:
            return f"its processor does not say which tokens stand for one ({error!r:.200})."
        return f"its processor makes other {differing[0]} than hftrain would." if differing else ""


@dataclass
class _PicturePrompts(Prompts):
    encoder: Any = None

    def encode(self, messages: list[Message], record: Record | None = None) -> list[int]:
        assert self.masker
        record, tokens = record or Record(), self.encoder.picture_tokens
        text = Marked(self.masker.of(record).prompt(messages, record.tools))
        text, pictures = tokens.written_out(text, self.encoder.pictures_of(messages), has_all=True)
        ids = tokens.opening(text.text) + self.tokenize.plain([text.text])[0]
        return PicturePrompt(ids, tokens.placed(ids, pictures)) if pictures else ids
