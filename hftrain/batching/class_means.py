"""Start a new classification head from the class means of what the untrained model sees in the training examples.

A random head needs hundreds of steps to grow to the size that a pretrained model's small features ask for, and
its gradients disturb the model until then. This one is linear discriminant analysis, which has a closed form.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.trainer_utils import has_length

from hftrain.batching.trainer import StepTrainer
from hftrain.devices.engine import engine_name
from hftrain.models.last_layer import last_layer
from hftrain.records import Example

_EXAMPLES, _OF_EACH_CLASS, _SEARCHED = 1024, 10, 20_000
_TOKENS_A_PASS = 1024
_SHRINKAGE = 0.3
_DROPOUT_NOISE = 0.1  # Most heads drop a tenth of their inputs in training, which large weights would magnify.
_DOUBT = 0.01  # Classes that are apart already would otherwise leave no gradient.
_SCALES = [2 ** (-power / 2) for power in range(41)]


def start_from_class_means(trainer: StepTrainer) -> str | None:
    """Returns what the head starts from, if it is new. Every rank does the same sums."""
    model = trainer.model
    if trainer.run_config.model.new_head == "random" or not getattr(model, "new_weights", None):
        return None
    name, layer = last_layer(model)
    plain_name = re.sub(r"^base_model\.model\.|\.modules_to_save\.default", "", name)  # As it was before any adapter.
    if f"{plain_name}.weight" not in model.new_weights:
        return None
    if is_deepspeed_zero3_enabled() or engine_name() == "fsdp":
        return "random weights, because class means need the whole model on each device"
    if not has_length(trainer.train_dataset):
        return "random weights, because class means need data that is not streamed"
    if not isinstance(_label_of(trainer.train_dataset[0]), int):
        return "random weights, because class means need one class for each example"
    examples, counts = _sample(trainer.train_dataset, layer.out_features, trainer.run_config.seed)
    features = _features(trainer, layer, examples)
    if not features.isfinite().all() or not features.std(0).nan_to_num().any():
        return "random weights, because the model sees no difference between the examples"
    priors = torch.tensor([counts[label] + 1.0 for label in range(layer.out_features)], dtype=torch.float64)
    weight, bias = discriminant(features, torch.tensor(list(map(_label_of, examples))), priors / priors.sum())
    with torch.no_grad():
        layer.weight.copy_(weight if layer.bias is not None else weight + bias[:, None] * _constant_of(features))
        if layer.bias is not None:
            layer.bias.copy_(bias)
    return f"the class means of {len(examples):,} examples"


def _label_of(example: Example) -> Any:
    """Ready examples may use either key."""
    return example.get("label", example.get("labels"))


def _sample(dataset: Any, classes: int, seed: int) -> tuple[list[Example], Counter[int]]:
    """Equally many of each class, as far as there are any; and how often each class was seen on the way."""
    quota, chosen, counts = max(_EXAMPLES // classes, _OF_EACH_CLASS), [], Counter[int]()
    for index in np.random.default_rng(seed).permutation(len(dataset))[:_SEARCHED].tolist():
        counts[label := _label_of(example := dataset[index])] += 1
        if counts[label] <= quota:
            chosen.append(example)
        if len(chosen) == quota * classes:
            break
    return chosen, counts


def _features(trainer: StepTrainer, layer: Any, examples: Sequence[Example]) -> Tensor:
    """What the layer is given for each example."""
    model, seen = trainer.model, list[tuple[Tensor, Tensor]]()
    features = torch.zeros(len(examples), layer.in_features, dtype=torch.float64)
    sizes = [max(trainer.size_of(example), 1) for example in examples]
    waiting, device = sorted(range(len(examples)), key=lambda index: -sizes[index]), layer.weight.device
    model.eval()
    hook = layer.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    with hook, torch.no_grad(), trainer.accelerator.autocast():
        while waiting:
            count = max(_TOKENS_A_PASS // sizes[waiting[0]], 1)
            part, waiting = waiting[:count], waiting[count:]
            inputs = {key: value.to(device) for key, value in trainer.collate(examples, part).inputs.items()}
            logits = model(**{key: value for key, value in inputs.items() if key != "labels"})["logits"]
            given, output = seen.pop()
            if given.ndim == 3:  # A decoder's head runs on every token, and the model then picks one.
                picked = (output.float() - logits[:, None].float()).abs().sum(-1).argmin(1)
                given = given[torch.arange(len(part), device=device), picked]
            features[part] = given.cpu().double()
    return features


def discriminant(features: Tensor, labels: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a bias. They are as sure of themselves as is best for examples that they were not fitted on."""
    ranks = torch.zeros_like(labels)
    for label in labels.unique():
        ranks[labels == label] = torch.arange(int((labels == label).sum()))
    is_tried = ranks % 4 == 1
    weight, bias = _fit(features[~is_tried], labels[~is_tried], len(priors))
    is_tried = is_tried if is_tried.any() else ~is_tried
    logits = features[is_tried] @ weight.T + bias
    losses = [functional.cross_entropy(each * logits, labels[is_tried], label_smoothing=_DOUBT) for each in _SCALES]
    scale = _SCALES[int(torch.stack(losses).argmin())]
    weight, bias = _fit(features, labels, len(priors))
    bias = scale * bias + priors.log()
    return scale * weight, bias - bias.mean()


def _fit(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    members = functional.one_hot(labels, classes).double()
    centre, sizes = features.mean(0), members.sum(0)[:, None]
    means = members.T @ (features - centre) / sizes.clamp(min=1)
    rest = features - centre - means[labels]
    floor = _SHRINKAGE * features.var(0, correction=0).mean() + _DROPOUT_NOISE * features.square().mean(0)
    weight = torch.linalg.solve(rest.T @ rest / len(rest) + floor.diag(), means.T).T
    return weight, -(weight * (means / 2 + centre)).sum(1)


def _constant_of(features: Tensor) -> Tensor:
    """Weights whose product with the features is as near 1 as can be. They stand in for a bias."""
    moments = features.T @ features / len(features)
    ridge = _SHRINKAGE * features.var(0).mean() * torch.eye(len(moments))
    return torch.linalg.solve(moments + ridge, features.mean(0))
