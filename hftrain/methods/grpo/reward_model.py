"""A trained reward model as a reward. It reads each chat with its own tokenizer and template, as `predict` does."""

from typing import Any

import torch
from accelerate import PartialState

from hftrain.devices.patches import outside_zero3
from hftrain.errors import UserError
from hftrain.packed.packing import Limits, padded_groups
from hftrain.prediction.inputs import use_trained_system_prompt
from hftrain.records import BadRow, Message, Record
from hftrain.saved import SavedModel

_TOKENS_A_PASS = 2048
_NO_WORDS = "."  # A chat template refuses an empty answer, but it must get a score.


def find_reward_model(name: str, key: str) -> SavedModel:
    try:
        saved = SavedModel.find(name)
        labels = saved.model_config().get("id2label", {})
        if saved.kind.peft_task == "SEQ_CLS" and len(labels) == 1:
            return saved if saved.run else SavedModel.find(name, ["method=reward"])
    except UserError as error:
        is_dotted = "." in name and "/" not in name
        raise UserError(f"{key}: {error}" + f" For a function, write {key}._target_={name}" * is_dotted) from error
    raise UserError(f"{key}: {name} does not give one score for a chat. Name a finished run of method=reward.")


class RewardModel:
    def __init__(self, model: str, key: str) -> None:
        saved, self._key = find_reward_model(model, key), key
        saved.config.data.overflow = "truncate"  # Every completion needs a score.
        use_trained_system_prompt(saved)
        self._system: list[Message] = (
            [{"role": "system", "content": text}] if (text := saved.config.data.system) else []
        )
        self._encoder, self._device = saved.load_encoder(), PartialState().device
        with outside_zero3(), torch.random.fork_rng(devices=[]):  # It is loaded in the first step after each start.
            self._model = saved.load(self._encoder.tokenizer, self._device)

    def __call__(self, prompts: list[list[Message]], completions: list[list[Message]], tools: list[Any]) -> list[float]:
        rows = zip(prompts, completions, tools, strict=True)
        inputs = [self._inputs(prompt, answer["content"], own) for prompt, (answer,), own in rows]
        scores = [0.0] * len(inputs)
        for group in padded_groups([len(each["input_ids"]) for each in inputs], Limits(_TOKENS_A_PASS), 1)[0]:
            batch = self._encoder.collate([inputs[at] for at in group])
            with torch.no_grad():
                found = self._model(**{name: value.to(self._device) for name, value in batch.items()})["logits"]
            for at, score in zip(group, found[:, 0].tolist(), strict=True):
                scores[at] = score
        return scores

    def _inputs(self, prompt: list[Message], answer: str, tools: Any) -> dict[str, Any]:
        prompt = prompt if prompt[0]["role"] == "system" else self._system + prompt
        given = prompt[-1]["content"] if prompt[-1].get("prefill") else ""
        said: Message = {"role": "assistant", "content": given + answer if (given + answer).strip() else _NO_WORDS}
        try:
            return self._encoder.inputs(Record(messages=[*prompt[: -1 if given else None], said], tools=tools))[0]
        except BadRow as cause:
            raise UserError(f"{self._key} cannot score the completion {answer!r:.80}: {cause}") from None
