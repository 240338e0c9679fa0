"""A method of one's own: classification with the focal loss, which weighs hard examples more."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Trainer


class FocalTrainer(Trainer):
    def __init__(self, gamma: float = 2.0, **kwargs: Any) -> None:
        super().__init__(data_collator=self.collate, **kwargs)
        self.gamma = gamma
        self.model_accepts_loss_kwargs = False  # The loss is a mean, so Trainer must divide it when it accumulates.

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Tensor]:
        ids = {"input_ids": [example["input_ids"] for example in examples]}
        inputs = self.processing_class.pad(ids, padding_side="right", return_tensors="pt")
        return {**inputs, "labels": torch.tensor([example["label"] for example in examples])}

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        losses = functional.cross_entropy(outputs.logits, inputs["labels"], reduction="none")
        loss = ((1 - (-losses).exp()) ** self.gamma * losses).mean()
        return (loss, outputs) if return_outputs else loss
