"""Batched generation that computes a shared prefix once, and nothing for a reply that has ended."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hftrain.console import log
from hftrain.generation.choosing import Cuts, choose
from hftrain.generation.copies import Copies
from hftrain.generation.from_source import SourceRunner
from hftrain.generation.prefix import after_prefix
from hftrain.generation.with_pictures import PicturePrompt, first_inputs, grid_positions

_SHORTEST_PREFIX = 16
_TOKENS_PER_ROW = 256  # Batches of prompts longer than this have fewer rows, so that memory stays bounded.
_ANY_CONTEXT = 2**62
_NOTHING, _TEXT, _PICTURES = range(3)  # What a rank is about to give the model.
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # Models with their own code keep the older names.


@dataclass
class Reply:
    ids: list[int] = field(default_factory=list)
    """Without the stop token."""
    stopped: bool = False
    """Whether it ended at a stop token, rather than at a limit."""
    stop: int | None = field(default=None, compare=False)
    """That token."""

    @property
    def with_stop(self) -> list[int]:
        return self.ids if self.stop is None else [*self.ids, self.stop]


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Eval mode for a while. Calling `eval` would have transformers reset the layers that a step has swapped."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    max_new_tokens: int,
    batch_size: int = 32,
    temperature: float = 0.0,
    seed: int | Sequence[int] = 0,
    sharded: bool = False,
    on_token: Callable[[int], None] | None = None,
    on_batch: Callable[[int], None] | None = None,
    start: Sequence[int] = (),
    processor: Any = None,
    copies: Sequence[int] = (),
    cuts: Cuts | None = None,
) -> list[Reply]:
    """A reply to each prompt, from a model in eval mode; greedy at temperature 0. No global random state is used.

    With a `seed` for each prompt, its reply does not depend on the other prompts.
    With `sharded` weights (ZeRO-3, FSDP) every rank must call this, each with its own prompts or with none.
    `on_batch` is told how many prompts have just been answered. An encoder-decoder's replies follow `start`.
    `processor` makes the inputs for prompts that have pictures. With `copies`, each prompt is computed once, and gets
    so many replies in a row.
    """
    runner: Any = SourceRunner(model, sharded, start) if start else _Runner(model, sharded, processor)
    randoms = [torch.Generator().manual_seed(each) for each in ([seed] if isinstance(seed, int) else seed)]
    randoms *= len(prompts) if isinstance(seed, int) else 1
    counts = list(copies) or [1] * len(prompts)
    replies = [[Reply() for _ in range(count)] for count in counts]
    room = [runner.room(prompt, max_new_tokens) for prompt in prompts]
    if too_long := sum(tokens < 1 for tokens in room):
        log.warning("%d prompt(s) fill the model's context of %d tokens, and get no reply.", too_long, runner.context)

    def answer(rows: list[int], shared: int) -> None:
        batch = runner.batch([prompts[row][shared:] if shared else prompts[row] for row in rows], shared)
        logits, longest = batch.next_logits(), max(len(prompts[row]) + room[row] for row in rows)
        if copies:
            logits = logits[batch.repeat([counts[row] for row in rows], longest)]
        going = [(reply, row) for row in rows for reply in replies[row]]
        while True:
            tokens = choose(logits, temperature, cuts or Cuts(), [randoms[row] for _, row in going])
            for (reply, _), token in zip(going, tokens.tolist(), strict=True):
                if token in stop_ids:
                    reply.stopped, reply.stop = True, token
                else:
                    reply.ids.append(token)
                    if on_token:
                        on_token(token)
            live = [at for at, (reply, row) in enumerate(going) if not reply.stopped and len(reply.ids) < room[row]]
            if not live:
                return
            batch.extend(tokens, live)
            going, logits = [going[at] for at in live], batch.next_logits()

    with torch.no_grad():
        if copies:  # Its probe must not run after a prefix.
            runner.can_share(0)
        asked = [row for row, tokens in enumerate(room) if tokens > 0]
        shown = [row for row in asked if isinstance(prompts[row], PicturePrompt)]
        for family in [*_families(prompts, sorted({*asked} - {*shown}), batch_size), *filter(None, [shown])]:
            prefix = [] if family is shown else _common_prefix([prompts[row] for row in family])
            if prefix and not runner.can_share(max(len(prompts[row]) + room[row] for row in family)):
                prefix = []
            with after_prefix(model, runner.cache_of(prefix)) if prefix else nullcontext():
                lengths = {row: len(prompts[row]) - len(prefix) for row in family}
                # Each new token reads all the weights, so for many replies one batch is worth its padding.
                for rows in [family] if copies and runner.can_pad else _batches(lengths, batch_size, runner.can_pad):
                    answer(rows, len(prefix))
                    if on_batch:
                        on_batch(len(rows))
        runner.wait_for_other_ranks()
    return [reply for own in replies for reply in own]


def _families(prompts: Sequence[Sequence[int]], rows: list[int], batch_size: int) -> list[list[int]]:
    """Prompts that begin alike and fill a batch, such as those of one system prompt; then all the others."""
    by_start = defaultdict(list)
    for row in rows:
        by_start[tuple(prompts[row][: 2 * _SHORTEST_PREFIX])].append(row)
    families = [family for family in by_start.values() if len(family) >= max(batch_size, 2)]
    others = sorted(set(rows).difference(*families))
    return [*families, others] if others else families


def _common_prefix(prompts: list[Sequence[int]]) -> list[int]:
    """Each prompt keeps its last token, whose output starts the reply."""
    prefix = commonprefix([list(prompt[:-1]) for prompt in prompts])  # noqa: RUF071
    return list(prefix) if len(prompts) > 1 and len(prefix) >= _SHORTEST_PREFIX else []


def _batches(lengths: dict[int, int], size: int, can_pad: bool) -> Iterator[list[int]]:
    """Longest first, so that there is little padding and a lack of memory shows at once."""
    waiting = sorted(lengths, key=lambda row: -lengths[row])
    while waiting:
        longest = lengths[waiting[0]]
        shortest = longest // 2 if can_pad else longest
        rows = waiting[: max(1, min(size, size * _TOKENS_PER_ROW // longest))]
        rows = [row for row in rows if lengths[row] >= shortest]
        yield rows
        del waiting[: len(rows)]


class _Runner:
    """One model: what it supports, and its forward passes, kept in step over the ranks if it is sharded."""

    def __init__(self, model: Any, sharded: bool, processor: Any) -> None:
        self.model, self.sharded, self.processor = model, sharded, processor
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        config = plain.config.get_text_config()
        self.device = plain.get_input_embeddings().weight.device
        self.context = getattr(config, "max_position_embeddings", None) or _ANY_CONTEXT
        self.parameters = inspect.signature(getattr(plain, "module", plain).forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), "")
        layers = DynamicCache(config=config).layers
        # Padding would enter the state of a recurrent or convolution layer.
        self.can_pad = "position_ids" in self.parameters and not getattr(plain, "_is_stateful", False)
        self.can_pad &= all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        self.window = min((getattr(layer, "sliding_window", _ANY_CONTEXT) for layer in layers), default=_ANY_CONTEXT)
        # Every rank probes, so a probe that fails part of the way through a pass fails alike on all of them.
        self._shares = None if not sharded else self._probe()

    def __call__(self, input_ids: Tensor, cache: Any = None, **inputs: Any) -> tuple[Tensor, Any]:
        """The logits of each row's last position, and the cache, if the model keeps one of the usual kind."""
        need = _PICTURES if any(name.startswith("pixel") or "patches" in name for name in inputs) else _TEXT
        while self._greatest_need(need) > need:
            self._idle_pass(_PICTURES)
        return self._forward(input_ids, cache, **inputs)

    def _forward(self, input_ids: Tensor, cache: Any = None, **inputs: Any) -> tuple[Tensor, Any]:
        options = {"use_cache": inputs.pop("use_cache", True), "logits_to_keep": 1, self.cache_name: cache}
        options = {name: value for name, value in options.items() if name in self.parameters}
        outputs = self.model(input_ids=input_ids, **inputs, **options)
        cache = getattr(outputs, self.cache_name, None)
        return outputs["logits"][:, -1], cache if isinstance(cache, Cache) else None

    def room(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        return min(max_new_tokens, self.context - len(prompt))

    def batch(self, prompts: list[Sequence[int]], offset: int) -> "_Batch":
        return _Batch(self, prompts, offset)

    def cache_of(self, ids: Sequence[int]) -> Any:
        return self(torch.tensor([ids], device=self.device))[1]

    def can_share(self, longest: int) -> bool:
        if self._shares is None:
            self._shares = self._probe()
        return self._shares and longest < self.window

    def _probe(self) -> bool:
        """Whether the model gives the same logits after a shared prefix as without one."""
        if not (self.can_pad and self.window > _SHORTEST_PREFIX and self.model.is_backend_compatible()):
            return False
        ids = list(range(10, 18))
        with torch.no_grad():
            whole, alone = (_Batch(self, [part], 0).next_logits().float() for part in (ids, ids[5:]))
            try:
                with after_prefix(self.model, self.cache_of(ids[:5])):
                    shared = _Batch(self, [ids[5:]], 5).next_logits().float()
            except (NotImplementedError, RuntimeError, AttributeError, IndexError, TypeError) as error:
                log.info("Generation computes each prompt in full: this model cannot share a prefix (%s).", error)
                return False
        # Rounding differs with the precision, so the measure is what leaving the prefix out would change.
        precise = not torch.is_autocast_enabled(self.device.type) and self.model.dtype == torch.float32
        if (shared - whole).norm() <= (1e-3 if precise else 0.1) * (alone - whole).norm():
            return True
        log.info("Generation computes each prompt in full: a shared prefix would change this model's output.")
        return False

    def wait_for_other_ranks(self) -> None:
        """A sharded pass needs every rank's part of the weights."""
        while need := self._greatest_need(_NOTHING):
            self._idle_pass(need)

    def _idle_pass(self, need: int) -> None:
        if need == _PICTURES:
            batch = _Batch(self, [PicturePrompt(*self.processor.dummy)], 0)
            self._forward(batch.ids, **batch.next_inputs())
        else:
            self._forward(torch.zeros((1, 1), dtype=torch.long, device=self.device))

    def _greatest_need(self, own: int) -> int:
        if not self.sharded:
            return own
        need = torch.tensor(float(own), device=self.device)
        dist.all_reduce(need, dist.ReduceOp.MAX)
        return int(need)


class _Batch:
    """Rows padded on the left, which start at position `offset` and grow by a token at a time."""

    def __init__(self, runner: _Runner, prompts: list[Sequence[int]], offset: int) -> None:
        width = max(map(len, prompts))
        self.runner, self.offset = runner, offset
        self.ids = torch.tensor([[0] * (width - len(ids)) + list(ids) for ids in prompts], device=runner.device)
        self.mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=runner.device)
        self.cache: Any = None
        self.shown = [prompt for prompt in prompts if isinstance(prompt, PicturePrompt)]
        self.copies: Copies | None = None
        self.lag: Tensor | int = 0
        """How far each row's next position is behind its length. On a grid, a picture takes fewer than its tokens."""

    def repeat(self, counts: list[int], longest: int) -> Tensor:
        """Continue each row so many times. Returns the old row of each new one."""
        rows = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(self.ids.device)
        if self.cache is not None and self.runner.can_share(longest) and not self.runner.sharded:
            self.copies, self.cache = Copies(self.cache, self.mask, counts), None
        elif self.cache is not None:
            self.cache.reorder_cache(rows)
        self.ids, self.mask = self.ids[rows], self.mask[rows]
        return rows

    def next_logits(self) -> Tensor:
        if self.copies:
            positions = self.mask.sum(1, keepdim=True) - 1 + self.offset
            with self.copies.next_token(self.runner.model):
                return self.runner(self.ids[:, -1:], position_ids=positions, use_cache=False)[0]
        new = slice(None) if self.cache is None else slice(-1, None)
        logits, self.cache = self.runner(self.ids[:, new], self.cache, **self.next_inputs())
        return logits

    def next_inputs(self) -> dict[str, Any]:
        new = slice(None) if self.cache is None else slice(-1, None)
        inputs = {"attention_mask": self.mask} if self.runner.can_pad else {}
        if "position_ids" in self.runner.parameters:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, new] + self.offset - self.lag
        if self.shown and self.cache is None:
            pictures = first_inputs(self.runner.model, self.runner.processor, self.shown, self.mask)
            if (positions := grid_positions(self.runner.model, self.ids, self.mask, pictures)) is not None:
                inputs["position_ids"] = positions
                self.lag = (self.mask.sum(1) - 1 - positions.amax((0, 2)))[:, None]
            inputs |= pictures
        return inputs

    def extend(self, tokens: Tensor, live: list[int]) -> None:
        """Add a token to each row, and keep only the live ones."""
        kept = torch.tensor(live, device=tokens.device)
        if self.cache is not None and len(live) < len(tokens):
            self.cache.reorder_cache(kept)
        if self.copies:
            self.copies.keep(kept)
        if torch.is_tensor(self.lag):
            self.lag = self.lag[kept]
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)[kept]
        self.mask = torch.cat([self.mask, torch.ones_like(tokens)[:, None]], dim=1)[kept]
