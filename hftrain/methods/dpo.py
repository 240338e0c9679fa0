"""Direct preference optimisation: TRL's trainer and losses, on rows in which a pair's prompt is computed once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor

from hftrain.devices.transfer import to_device
from hftrain.headline import Headline
from hftrain.kernels.choice import choose_layers
from hftrain.kernels.layers import FastLayers
from hftrain.packed.attention import RowInUse, current_row, tree_attention
from hftrain.packed.forward import Forward
from hftrain.packed.layouts import pack_row, to_items
from hftrain.packed.packing import Limits
from hftrain.packed.probe import choose_forward
from hftrain.pair_margins import KeepsMargins
from hftrain.with_trl import TrlDefaults, WithReference, trl


@dataclass
class DpoArguments(TrlDefaults, trl.DPOConfig):
    max_length: int | None = None


class DpoTrainer(WithReference, KeepsMargins, trl.DPOTrainer):
    packs = evaluation_repeats = True
    logged_share, logged_margin = "rewards/accuracies", "rewards/margins"

    @cached_property
    def forward(self) -> Forward:
        """Chosen at the first batch, when the model is on its devices."""
        # A router's balancing loss counts tokens, so it would change if the prompt's were counted once.
        enabled = self.run_config.packing.enabled and not self.aux_loss_enabled
        forward = choose_forward(self, enabled, Limits(0, trunks=False))
        for model in filter(None, (self.model, self.ref_model)) if forward.kernel else ():
            module = self.accelerator.unwrap_model(model, keep_torch_compile=False)
            module = module.get_base_model() if hasattr(module, "peft_config") else module
            module.forward = _packing(module, module.forward, str(forward.kernel))
        return forward

    @cached_property
    def fast_layers(self) -> FastLayers:
        return choose_layers(self, self.run_config.packing.enabled)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.model.train()  # A change of mode has transformers reset some layers, so it must come first.
        with self.forward.attention(), self.fast_layers.in_use():
            return super().training_step(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.forward.attention(), self.fast_layers.in_use():
            return super().prediction_step(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """TRL does not return the rewards. The chosen and the rejected ones are the first vectors that it gathers."""
        gather, vectors = self.accelerator.gather, []

        def watched(tensor: Tensor) -> Tensor:
            vectors.extend([tensor] * (tensor.ndim == 1))
            return gather(tensor)

        self.accelerator.gather = watched
        try:
            result = super().compute_loss(*args, **kwargs)
        finally:
            del self.accelerator.gather
        if vectors:
            self.note_margins(vectors[0] - vectors[1])
        return result

    def headline(self, scores: dict[str, float], held_out: int) -> Headline:
        return replace(super().headline(scores, held_out), starts_tied=True)


def _packing(module: Any, padded_forward: Callable[..., Any], kernel: str) -> Callable[..., Any]:
    """Run TRL's padded batch as one prefix tree, and give each token's results back in the padded layout."""

    @wraps(padded_forward)
    def forward(*args: Any, **inputs: Any) -> Any:
        if not inputs.get("fused_lm_head"):
            return padded_forward(*args, **inputs)
        ids, labels = inputs["input_ids"], inputs["labels"]
        rows = zip(ids.tolist(), labels.tolist(), strict=True)
        row = pack_row(to_items([{"input_ids": tokens, "labels": wanted} for tokens, wanted in rows]))
        tokens, positions, sources, targets, owners = (
            to_device(array, ids.device)
            for array in (row.input_ids, row.positions, row.sources, row.targets, row.owners)
        )

        def keep_sources(_: Any, __: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[:, sources]

        packed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "position_ids": positions[None]}
        reset = current_row.set(RowInUse(row, kernel))
        try:
            with tree_attention(module.config.get_text_config()), module.base_model.register_forward_hook(keep_sources):
                outputs = padded_forward(**packed, shift_labels=targets[None], fused_lm_head=True)
        finally:
            current_row.reset(reset)
        for name, value in outputs.items():
            if isinstance(value, Tensor) and value.dim() == 2:
                blank = value.new_zeros(len(ids), ids.shape[1] - 1)
                outputs[name] = blank.index_put((owners, positions[sources]), value[0])
        return outputs

    return forward
