"""Run a causal language model on a PackedRow or a PaddedBatch, and get the loss of each target."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hftrain.devices.transfer import to_device
from hftrain.packed.attention import RowInUse, current_row, tree_attention
from hftrain.packed.head import LogitTransform, chunk_size, linear_losses, module_losses
from hftrain.packed.layouts import Batch, PackedRow, PaddedBatch
from hftrain.packed.lengths import forget_longest_pass, text_config


@dataclass
class Forward:
    """How one model is run. `probe` finds the fastest way that is exact for it."""

    module: Any
    """The model without its DDP or DeepSpeed wrapper."""
    device: torch.device
    kernel: str | None = None
    """The attention kernel for packed rows; None means padded batches."""
    transform: LogitTransform | None = None
    """What the model does to its head's output. None means that it computes all of its logits itself."""
    sharded: bool = False

    @property
    def vocabulary(self) -> int:
        return text_config(self.module).vocab_size

    def attention(self) -> AbstractContextManager[None]:
        """Hold this around forward and backward."""
        return tree_attention(text_config(self.module)) if self.kernel else nullcontext()

    def losses(self, model: nn.Module, batch: Batch, summed: bool = True) -> Tensor:
        """Each target's loss. Pass `summed=False` if the targets will get different weights."""
        sources, targets = self.tensor(batch.sources), self.tensor(batch.targets)
        if self.transform is None:
            outputs = self.call(model, batch)
            logits = outputs["logits"].flatten(0, 1)[sources]
            losses = functional.cross_entropy(logits.float(), targets, reduction="none")
        else:
            with self.head_replaced(lambda hidden, own: self.head_losses(batch, hidden[sources], own, targets, summed)):
                outputs = self.call(model, batch)
            losses = outputs["logits"].flatten()  # The replaced head's output.
        if summed and model.training and isinstance(balance := outputs.get("aux_loss"), Tensor):
            losses = losses + getattr(text_config(self.module), "router_aux_loss_coef", 0.0) * balance
        return losses

    def call(self, model: nn.Module, batch: Batch, calls: list[Any] | None = None, **inputs: Any) -> Any:
        """`inputs` go to the model, in place of any that the batch would give."""
        input_ids = inputs["input_ids"] if "input_ids" in inputs else self.tensor(batch.input_ids)
        for rope in self._dynamic_ropes:
            forget_longest_pass(rope)
        inputs |= {"input_ids": input_ids} | ({"use_cache": False} if hasattr(self.module, "generation_config") else {})
        if isinstance(batch, PaddedBatch):
            return model(**{"attention_mask": self.tensor(batch.attention_mask)} | inputs)
        assert isinstance(batch, PackedRow) and self.kernel
        token = current_row.set(RowInUse(batch, self.kernel, calls))
        try:
            # With no mask, transformers would guess at sequence boundaries from the positions.
            mask, positions = torch.ones_like(input_ids), self.tensor(batch.positions)[None]
            return model(**{"attention_mask": mask, "position_ids": positions} | inputs)
        finally:
            current_row.reset(token)

    @contextmanager
    def head_replaced(
        self, replacement: Callable[[Tensor, Any], Tensor], bypass_transform: bool = True
    ) -> Iterator[None]:
        """Have the model return `replacement(hidden states, the head's own forward)` as its logits.

        It runs inside the head's call, and leaves through the model's output, because that is where ZeRO-3, FSDP
        and DDP put their hooks. `bypass_transform` keeps the model from scaling or capping the result.
        """
        head = self.module.get_output_embeddings()
        own, was_patched = head.forward, "forward" in vars(head)
        results: list[Tensor] = []
        with ExitStack() as stack:
            head.forward = lambda hidden: replacement(hidden.flatten(0, -2), own)[None]
            stack.callback(lambda: setattr(head, "forward", own) if was_patched else delattr(head, "forward"))
            if bypass_transform:
                stack.enter_context(head.register_forward_hook(lambda _, __, output: results.append(output)))
                stack.enter_context(
                    self.module.register_forward_hook(
                        lambda _, __, output: setattr(output, "logits", results.pop()), prepend=True
                    )
                )
            yield

    def tensor(self, array: Any) -> Tensor:
        return to_device(array, self.device)

    def head_losses(self, batch: Batch, hidden: Tensor, own: Any, targets: Tensor, summed: bool) -> Tensor:
        """From the states that predict the batch's targets. `own` is the head's own forward."""
        assert self.transform
        head = self.module.get_output_embeddings()
        is_plain = type(head) is nn.Linear and head.bias is None
        if is_plain and (summed or not (head.weight.requires_grad and torch.is_grad_enabled())):
            return linear_losses(hidden, head.weight, targets, self.transform)[:, None]
        # Sharded ranks must call the head's inner modules equally often.
        size = len(targets) if self.sharded else chunk_size(self.vocabulary, self.device)
        return module_losses(hidden, own, targets, self.transform, size)[:, None]

    @cached_property
    def _dynamic_ropes(self) -> list[nn.Module]:
        return [layer for layer in self.module.modules() if "dynamic" in str(vars(layer).get("rope_type"))]
