"""Run a saved model on a batch of rows: inputs of like length together, and a share of them on each device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, send_to_device

from hftrain.chat.tokens import decode
from hftrain.console import log
from hftrain.data.encoder import Encoder
from hftrain.devices.engine import check_launch, is_sharded, world_size
from hftrain.devices.transfer import in_precision
from hftrain.errors import UserError
from hftrain.generation.sampling import generate
from hftrain.kernels.choice import checked_layers, first_weight
from hftrain.kernels.layers import FastLayers
from hftrain.models.merging import merged
from hftrain.packed.lengths import rope_boundary
from hftrain.packed.packing import Limits, padded_groups
from hftrain.records import Example, Record
from hftrain.saved import SavedModel

DEFAULT_NEW_TOKENS = 512
_TOKENS_A_PASS = {"cpu": 512, "other": 4096}  # More would only add padding on a CPU.
Rows = Sequence[tuple[Record, list[Example]]]


class ModelOutputs:
    def __init__(self, saved: SavedModel, encoder: Encoder, shows_calls: bool = False) -> None:
        check_launch()
        if is_sharded():
            raise UserError("hftrain predict runs on one process, or on several with accelerate_configs/ddp.yaml.")
        self.rank, device = 0, "cpu" if "args.use_cpu" in saved.overridden and saved.config.args["use_cpu"] else None
        if world_size() > 1:
            state = PartialState(cpu=bool(device) or not torch.accelerator.is_available())
            self.rank, device = state.process_index, state.device
        self.model = saved.load(encoder.tokenizer, device)
        first = next(self.model.parameters())
        if first.dtype == torch.float32:  # In 16 bits, merging would round much of an adapter away.
            self.model = merged(self.model)
        self.encoder, self.device, self.generates = encoder, first.device, saved.kind.generates
        self._kind, self._dtype = saved.kind, first_weight(self.model).dtype
        self.batch_size = saved.config.evaluation.batch_size
        self.max_new_tokens = saved.config.evaluation.max_new_tokens or DEFAULT_NEW_TOKENS
        tokens = saved.config.packing.token_budget if "packing.token_budget" in saved.overridden else None
        tokens = tokens or _TOKENS_A_PASS["cpu" if self.device.type == "cpu" else "other"]
        self.limits = Limits(tokens, encoder.examples_a_pass, alone_from=rope_boundary(self.model) + 1)
        swaps_layers = saved.config.packing.enabled and not self.generates
        self.fast_layers = checked_layers(self.model) if swaps_layers else FastLayers()
        self._shows_calls = shows_calls
        self._cut = self._broken = 0

    def predict(self, rows: Rows, advance: Callable[[int], None]) -> list[dict[str, Any]]:
        """Every rank gets every row's prediction. `advance` is told how many rows have just been done."""
        sizes = {at: sum(map(self._size, inputs)) for at, (_, inputs) in enumerate(rows) if inputs}
        own = sorted(sizes, key=sizes.__getitem__)[self.rank :: world_size()]
        places = [(at, number) for at in own for number in range(len(rows[at][1]))]
        inputs = [rows[at][1][number] for at, number in places]
        waiting: dict[int, dict[int, Any]] = {}
        done: dict[int, dict[str, Any]] = {}
        advance(len(rows) - len(sizes))
        for index, output in self._replies(inputs, advance) if self.generates else self._tensors(inputs):
            at, number = places[index]
            waiting.setdefault(at, {})[number] = output
            if len(waiting[at]) == len(rows[at][1]):  # Predict now, to free the logits.
                done[at] = self.encoder.predict(*rows[at], [each for _, each in sorted(waiting.pop(at).items())])
                done[at] = self._calls(rows[at][0], output) | done[at] if self._shows_calls else done[at]
                advance(0 if self.generates else world_size())
        done = dict(_from_all_ranks(list(done.items())))
        return [done.get(at, {}) for at in range(len(rows))]

    def _calls(self, record: Record, output: dict[str, Any]) -> dict[str, Any]:
        parsed = self.encoder.prompter.calls.read(output["text"], record.tools)
        self._broken += parsed.is_broken
        return {"tool_calls": parsed.shown}

    def warn_of_lost_replies(self) -> None:
        if broken := sum(_from_all_ranks([self._broken])):
            log.warning("%d replies have a tool call that cannot be read, so their tool_calls is null.", broken)
        if cut := sum(_from_all_ranks([self._cut])):
            log.warning(
                "%d replies were cut at --max-new-tokens %d, or at the model's context.", cut, self.max_new_tokens
            )

    def _size(self, inputs: Example) -> int:
        """A plain text's inputs need not look like the method's examples, as a DPO model's prompts do not."""
        return len(inputs["input_ids"]) if "input_ids" in inputs else max(self.encoder.count_tokens(inputs), 1)

    def _tensors(self, inputs: list[Example]) -> Iterator[tuple[int, dict[str, Any]]]:
        for group in padded_groups([self._size(each) for each in inputs], self.limits, 1)[0]:
            batch = send_to_device(self.encoder.collate([inputs[index] for index in group]), self.device)
            batch = in_precision(batch, self._dtype) if self.encoder.media_processor else batch
            with torch.inference_mode(), self.fast_layers.in_use():
                outputs = self._kind.infer(self.model, batch)
            tensors = {
                name: value for name, value in outputs.items() if isinstance(value, torch.Tensor) and value.dim()
            }
            for row, index in enumerate(group):
                yield index, {name: value[row] for name, value in tensors.items()}

    def _replies(self, inputs: list[Example], advance: Callable[[int], None]) -> Iterator[tuple[int, dict[str, Any]]]:
        prompts = self.encoder.prompter
        replies = generate(
            self.model,
            [each["input_ids"] for each in inputs],
            prompts.stop_ids(self.model),
            self.max_new_tokens,
            self.batch_size,
            on_batch=lambda count: advance(count * world_size()),
            start=prompts.start_ids(self.model),
            processor=prompts.processor,
        )
        for index, reply in enumerate(replies):
            self._cut += not reply.stopped
            # A continuation keeps the space that joins it to its text.
            text = decode(prompts.tokenizer, reply.ids) if inputs[index].get("continues") else prompts.decode(reply.ids)
            yield index, {"text": text, "stopped": reply.stopped}


def _from_all_ranks(items: list[Any]) -> list[Any]:
    return gather_object(items) if world_size() > 1 else items
