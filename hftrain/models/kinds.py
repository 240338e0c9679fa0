"""Kinds of model: how each is loaded, adapted, checked and shown on its card. `method.model` names one."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hftrain.config.targets import locate
from hftrain.errors import UserError
from hftrain.models.source import model_json

if TYPE_CHECKING:
    from torch import Tensor

    from hftrain.config.schema import ModelConfig


class ModelKind:
    """A subclass sets `auto_class`, and whatever else differs."""

    auto_class: ClassVar[str] = "AutoModel"
    """The class of transformers that loads it."""
    description: ClassVar[str] = "another kind of model"
    """For the error when a model does not fit, after "method=NAME needs"."""
    peft_task: ClassVar[str | None] = None
    """The `task_type` of its adapters, if PEFT has one."""
    pipeline_tag: ClassVar[str | None] = None
    """Its task on the Hub."""
    generates: ClassVar[bool] = False
    """It replies to a prompt, so it can chat, and its replies can be scored."""
    reads_source: ClassVar[bool] = False
    """An encoder reads its prompt, and its reply is a text apart. It has no chat template and no control tokens."""
    new_head: ClassVar[bool] = False
    """Its last layers are not in the base model. They are trained whole, and saved with an adapter."""
    loader: ClassVar[str | None] = None
    """The dotted path of the class that users load an export with, if it is not one of transformers or PEFT."""
    processor_class: ClassVar[str | None] = None
    """For a model that takes pictures or sound: the class of transformers that loads its processor."""
    sees_pictures: ClassVar[bool] = False
    """Its chats may have pictures."""
    used_as_pipeline: ClassVar[bool] = False
    """The card's `model` is the `pipeline` for its `pipeline_tag`."""

    @property
    def continues_text(self) -> bool:
        return self.generates and not self.reads_source

    @property
    def model_class(self) -> Any:
        import transformers

        return getattr(transformers, self.auto_class)

    def why_unfit(self, model_config: Any) -> str | None:
        """What is wrong with a model for this kind, in words that follow its name."""
        own_code = getattr(model_config, "auto_map", {})
        if type(model_config) in self.model_class._model_mapping or self.auto_class in own_code:
            return None
        return f"is a {model_config.model_type} model"

    def head_modules(self, model: Any) -> list[str]:
        """The new layers that an adapter must save. PEFT knows only a classifier's. A pooler may be random too."""
        pooler = ["pooler"] if any(name.endswith("pooler") for name, _ in model.named_modules()) else []
        others = [
            name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]
        ]
        return pooler if self.peft_task == "SEQ_CLS" else pooler + others

    def frozen_modules(self, model: Any, settings: "ModelConfig") -> list[str]:
        """The parts that are neither trained nor given an adapter."""
        return []

    def before_adapter(self, model: Any, adapter: str, revision: str | None) -> None:
        """Give a base model whatever else the adapter's folder holds that PEFT will not load."""

    def saved_settings(self, name: str, revision: str | None) -> dict[str, Any]:
        """What `Encoder.restore` is given of a saved model."""
        return model_json(name, "config.json", revision)

    def start_head(self, model: Any, new_weights: Collection[str]) -> None:
        """Set starting values in a model that has just been loaded to be trained. `new_weights` are the random ones."""

    def continue_head(self, model: Any, saved_config: dict[str, Any]) -> None:
        """Runs after `start_head`, once any adapter is loaded too, with the config.json saved beside those weights."""

    def loads_adapters(self, model_config: Any) -> bool:
        """Whether the ecosystem's loader takes an adapter's folder. If not, every export is merged."""
        return True

    def finish_export(self, folder: Path) -> None:
        """Turn a copy of a checkpoint's files into what the ecosystem's loader expects. It may run on an export too."""

    def sample_inputs(self, ids: "Tensor") -> dict[str, Any]:
        """Inputs on which an export is compared with its source, given the ids of one short text, as a batch."""
        return {"input_ids": ids}

    def sample_media(self, model_config: Any) -> dict[str, Any]:
        """The same for a model that has a `processor_class`."""
        raise NotImplementedError

    def infer(self, model: Any, batch: dict[str, Any]) -> Any:
        """The tensors that `Encoder.predict` is given, by name, with a row for each input."""
        return model(**batch)

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        """The part of the card's snippet that uses `model` and `tokenizer`."""
        return ""


class CausalLm(ModelKind):
    auto_class = "AutoModelForCausalLM"
    description = "a causal language model, such as SmolLM2, Llama or GPT-2"
    peft_task: ClassVar[str | None] = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    generates = True

    def why_unfit(self, model_config: Any) -> str | None:
        """transformers has a causal class for many decoders that are no language models on their own."""
        family, is_decoder = model_config.model_type, getattr(model_config, "is_decoder", False)
        # Chat models that also take images or audio, such as Gemma 3, are language models on text alone.
        if family in ("whisper", "musicgen", "musicgen_melody", "moshi", "moss_transcribe_diarize"):
            return f"({family}) is a speech or music model, and would be trained with no audio"
        if family in ("trocr", "git", "got_ocr2", "vision-encoder-decoder"):
            return f"({family}) describes or reads images, and would be trained with none"
        if family in ("gemma4_assistant", "gemma4_unified_assistant"):
            return f"({family}) drafts tokens from another model's hidden states, and cannot run alone"
        if getattr(model_config, "is_encoder_decoder", False) and not is_decoder:
            return f"({family}) is an encoder-decoder model, and its decoder would be trained without the encoder"
        if is_encoder(model_config) and not is_decoder:  # BERT would see the tokens that it is asked to predict.
            return f"is a {family} model"
        return super().why_unfit(model_config)

    def sample_inputs(self, ids: "Tensor") -> dict[str, Any]:
        return {"input_ids": ids, "use_cache": False}  # As in training.

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        chat = _chat_inputs(system, {"user": "Hello!"}, "add_generation_prompt=True, ")
        return (chat if has_chat_template else _TEXT_INPUTS) + (
            "output = model.generate(**inputs, max_new_tokens=256)\n"
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))'
        )


class MaskedLm(ModelKind):
    auto_class = "AutoModelForMaskedLM"
    description = "a masked language model, such as BERT or RoBERTa"
    pipeline_tag = "fill-mask"

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        return (
            'inputs = tokenizer(f"The sky is {tokenizer.mask_token}.", return_tensors="pt")\n'
            'logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]\n'
            "print(tokenizer.decode(logits.argmax(-1)))"
        )


class SequenceClassifier(ModelKind):
    auto_class = "AutoModelForSequenceClassification"
    description = "a text encoder or decoder"
    peft_task = "SEQ_CLS"
    pipeline_tag = "text-classification"
    new_head = True

    def usage(self, model_config: dict[str, Any], has_chat_template: bool, system: str | None) -> str:
        if len(model_config.get("id2label", {})) == 1:
            chat = _chat_inputs(system, {"user": "Hello!", "assistant": "Hi!"})
            return (chat if has_chat_template else _TEXT_INPUTS) + "print(model(**inputs).logits[0, 0].item())"
        return (
            'logits = model(**tokenizer("Your text", return_tensors="pt")).logits[0]\n'
            "print(model.config.id2label[logits.argmax().item()])"
        )


_SHORT_NAMES = {
    "causal_lm": "kinds.CausalLm",
    "masked_lm": "kinds.MaskedLm",
    "sequence_classification": "kinds.SequenceClassifier",
    "regression": "regressor.Regressor",
    "multi_label_classification": "multilabel_classifier.MultilabelClassifier",
    "token_classification": "token_classifier.TokenClassifier",
    "encoder_decoder": "encoder_decoder.EncoderDecoder",
    "embedder": "embedder.Embedder",
    "cross_encoder": "cross_encoder.CrossEncoder",
    "image_classification": "image_classifier.ImageClassifier",
    "vision_language": "vision_language.VisionLanguage",
    "speech_recognition": "speech_recogniser.SpeechRecogniser",
}
_TEXT_INPUTS = 'inputs = tokenizer("Once upon a time", return_tensors="pt", return_token_type_ids=False)\n'


def kind_of(name: str) -> ModelKind:
    """The kind that `method.model` names."""
    path = f"hftrain.models.{_SHORT_NAMES[name]}" if name in _SHORT_NAMES else name
    found = locate(path, "method.model") if "." in path else None
    if not (isinstance(found, type) and issubclass(found, ModelKind)):
        raise UserError(
            f"method.model={name}: give {', '.join(_SHORT_NAMES)}, or the dotted path of a ModelKind subclass."
        )
    return found()


def is_encoder(model_config: Any) -> bool:
    return type(model_config) in MaskedLm().model_class._model_mapping


def _chat_inputs(system: str | None, turns: dict[str, str], options: str = "") -> str:
    messages = [{"role": role, "content": text} for role, text in {"system": system, **turns}.items() if text]
    return (
        f"messages = {json.dumps(messages, ensure_ascii=False)}\n"
        f'inputs = tokenizer.apply_chat_template(messages, {options}return_tensors="pt", return_dict=True)\n'
    )
