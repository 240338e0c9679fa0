"""ContraCLM: the next-token loss, plus contrastive losses between two views of each token and of each sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from hftrain.batching.trainer import StepTrainer
from hftrain.console import log
from hftrain.devices.engine import is_sharded
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import FILLER, Item, count_targets, pad_batch, to_items
from hftrain.packed.packing import padded_groups
from hftrain.packed.probe import probe
from hftrain.records import IGNORE, Example
from hftrain.traits import KeepsRunningSums, MemoryUse


def token_loss(hidden_1: Tensor, hidden_2: Tensor, mask: Tensor, temperature: float = 0.05) -> Tensor:
    """Contrast the tokens within each sequence, and average the sequences. The views are [batch, length, width]."""
    rows = mask.bool().any(1)
    return _contrast(hidden_1[rows], hidden_2[rows], mask[rows].bool(), temperature).sum() / rows.sum().clamp(min=1)


def sequence_loss(hidden_1: Tensor, hidden_2: Tensor, mask: Tensor, temperature: float = 0.05) -> Tensor:
    """Contrast the sequences' mean states across the batch."""
    return token_loss(_pool(hidden_1, mask)[None], _pool(hidden_2, mask)[None], mask.bool().any(1)[None], temperature)


def _pool(hidden: Tensor, mask: Tensor) -> Tensor:
    real = mask.bool()[..., None]
    return hidden.float().masked_fill(~real, 0).sum(-2) / real.sum(-2).clamp(min=1)


def _contrast(first: Tensor, second: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """For each row, the mean loss of finding a vector's partner among all the row's other vectors."""
    with torch.autocast(first.device.type, enabled=False):
        real = mask.repeat(1, 2)
        vectors = functional.normalize(torch.cat([first, second], 1).float().masked_fill(~real[..., None], 0), dim=-1)
        itself = torch.eye(real.shape[1], dtype=torch.bool, device=real.device)
        scores = (vectors @ vectors.mT / temperature).masked_fill(itself | ~real[:, None], -torch.inf)
        partner = (vectors * vectors.roll(mask.shape[1], 1)).sum(-1) / temperature
        return ((scores.logsumexp(-1) - partner) * real).sum(1) / real.sum(1)


class ContraClmTrainer(StepTrainer, KeepsRunningSums):
    """Every other example of the step is a negative, whichever rank and forward pass it is in."""

    def __init__(
        self,
        *,
        token_weight: NonNegativeFloat = 1.0,
        sequence_weight: NonNegativeFloat = 1.0,
        temperature: PositiveFloat = 0.05,
        views: Literal["two_passes", "hidden_dropout"] = "two_passes",
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.weights = {"mle_loss": 1.0, "token_loss": token_weight, "sequence_loss": sequence_weight}
        self.temperature, self.dropout = temperature, dropout
        self.contrasts = bool(token_weight or sequence_weight)
        self.two_passes = self.contrasts and views == "two_passes"
        self.sums, self.steps_summed = torch.zeros(3, device=self.args.device), 0
        if views == "hidden_dropout":
            for owner, name in _dropout_rates(self.model):
                setattr(owner, name, 0.0)
        elif self.contrasts and not _dropout_rates(self.model):
            log.warning("The model has no dropout, so its two views are the same. Set trainer.views=hidden_dropout.")

    @classmethod
    def memory_use(cls, config: Any, args: Any) -> MemoryUse:
        return MemoryUse(head="lean", views=1 if config.trainer.options.get("views") == "hidden_dropout" else 2)

    def prepare(self) -> None:
        super().prepare()
        module = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        plain = Forward(module, self.args.device, sharded=is_sharded())
        with self.accelerator.autocast():  # Rows are not packed: examples with one prefix would share its dropout.
            self.forward = probe(self.model, plain, pack=False, trunks=False, low_precision=False)[0]

    def count(self, examples: Sequence[Example]) -> int:
        return count_targets(examples)

    def split(self, examples: Sequence[Example]) -> list[list[Any]]:
        items = to_items(examples)
        if self.model.training:  # There an index is a row of the table of vectors. In evaluation it names the example.
            items = [replace(item, index=index) for index, item in enumerate(items)]
        shares = padded_groups([len(item.ids) for item in items], self.limits, self.args.world_size)
        return [[[items[index] for index in group] for group in share] for share in shares]

    def collate(self, examples: Sequence[Example], part: list[Item] | None) -> list[Item]:
        return part or []

    def own_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, bool]]:
        if self.model.training:
            shares = self.split(examples)
            self.examples, self.targets = sum(len(part) for share in shares for part in share), self.count(examples)
            self.pooled = None
            if self.weights["sequence_loss"] and max(map(len, shares)) > 1:
                # A pass needs the vectors of the later ones, so all are first run without gradients.
                with torch.no_grad(), self.accelerator.autocast():
                    tables = (
                        self._table(part, *self._run(self.model, part)[1:]) for part, _ in super().own_batches(examples)
                    )
                    self.pooled = self.accelerator.reduce(sum(tables), "sum")
            self.steps_summed += 1
        yield from super().own_batches(examples)

    def summed_loss(self, model: nn.Module, batch: list[Item]) -> Tensor:
        if not (model.training and self.contrasts):
            padded = pad_batch(batch or [FILLER])
            loss = (losses := self.forward.losses(model, padded)).sum()
            if not model.training:
                self.note_losses(padded.owners, losses)
            self.sums[0] += loss.detach() / self.targets if model.training else 0
            return loss
        losses, views, mask = self._run(model, batch)
        terms = [losses.sum() / self.targets, losses.new_zeros(()), losses.new_zeros(())]
        share = len(batch) / self.examples
        if self.weights["token_loss"]:
            terms[1] = token_loss(views[0], views[1], mask, self.temperature) * share
        if self.weights["sequence_loss"]:
            own = self._table(batch, views, mask)
            pooled = self.accelerator.reduce(own.detach(), "sum") if self.pooled is None else self.pooled
            pooled = (pooled + (own - own.detach()))[:, :, None]
            whole = sequence_loss(pooled[0], pooled[1], pooled.new_ones(self.examples, 1), self.temperature)
            # The gradient is that of the whole step's loss for these examples; the value is their share of it.
            terms[2] = whole - whole.detach() * (1 - share)
        self.sums += torch.stack(terms).detach()
        weighted = [weight * term for weight, term in zip(self.weights.values(), terms, strict=True)]
        return torch.stack(weighted).sum() * self.targets

    def _run(self, model: nn.Module, items: list[Item]) -> tuple[Tensor, Tensor, Tensor]:
        """The next-token losses, both views and their mask. The same items get the same dropout within a step."""
        items = items or [FILLER]
        copies = [replace(item, next_labels=np.full_like(item.next_labels, IGNORE)) for item in items]
        batch, device = pad_batch(items + copies * self.two_passes), self.args.device
        seen: list[Tensor] = []
        head = self.forward.module.get_output_embeddings()
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self._seed(items[0]))
            with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                losses = self.forward.losses(model, batch)
        mask = self.forward.tensor(batch.attention_mask[: len(items)])
        if self.two_passes:
            return losses, seen[0].unflatten(0, (2, -1)), mask
        kept = torch.zeros((2, *seen[0].shape), device=device)
        for row, item in enumerate(items):
            generator = torch.Generator(device).manual_seed(self._seed(item))
            draws = torch.rand((2, len(item.ids), kept.shape[-1]), generator=generator, device=device)
            kept[:, row, : len(item.ids)] = draws >= self.dropout
        return losses, seen[0] * kept / (1 - self.dropout), mask

    def _seed(self, item: Item) -> int:
        return int(np.random.default_rng([self.args.seed, self.state.global_step, item.index]).integers(2**31))

    def _table(self, items: list[Item], views: Tensor, mask: Tensor) -> Tensor:
        """Both mean states of each example of the step; zero for those of other passes."""
        indices = torch.tensor([item.index for item in items], dtype=torch.long, device=views.device)
        table = torch.zeros((2, self.examples, views.shape[-1]), device=views.device)
        return table.index_copy(1, indices, _pool(views, mask)[:, : len(items)])

    @property
    def unlogged(self) -> dict[str, Any]:
        """What the next log line needs from the steps so far. Each checkpoint keeps it."""
        return {"sums": self.accelerator.reduce(self.sums, "sum").tolist(), "steps": self.steps_summed}

    @unlogged.setter
    def unlogged(self, saved: dict[str, Any]) -> None:
        self.sums = self.sums.new_tensor(saved["sums"]) / self.args.world_size
        self.steps_summed = saved["steps"]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self.steps_summed:
            means = (self.accelerator.reduce(self.sums, "sum") / self.steps_summed).tolist()
            logs |= {name: mean for name, mean in zip(self.weights, means, strict=True) if self.weights[name]}
            self.sums, self.steps_summed = torch.zeros_like(self.sums), 0
        super().log(logs, start_time)


def _dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the model keeps a dropout rate that is not zero. Attention layers often keep theirs as a number."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and value and ("dropout" in name or isinstance(module, nn.Dropout))
    ]
