"""Find out, on the real model, whether packed rows and `packed.head` give what its plain forward pass gives."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from hftrain.console import log
from hftrain.devices.engine import is_sharded
from hftrain.errors import UserError
from hftrain.kernels.agreement import distance
from hftrain.kernels.choice import first_weight
from hftrain.kernels.products import compute_dtype
from hftrain.out_of_memory import is_out_of_memory
from hftrain.packed.attention import Unsupported, has_flash_attention
from hftrain.packed.forward import Forward
from hftrain.packed.head import LogitTransform, chunk_size
from hftrain.packed.kernel_checks import attention_fault, head_fault
from hftrain.packed.layouts import Batch, Item, pack_row, pad_batch, to_items
from hftrain.packed.lengths import text_config
from hftrain.packed.packing import Limits
from hftrain.packed.sequences import EFFICIENT, VARLEN
from hftrain.packed.tiles import TILED

# Stand-in logits: a tiny one shows the model's scale, a huge one its cap, and the others check both.
_RAMP = torch.cat([torch.tensor([2.0**-10, 2.0**30]), torch.linspace(-200, 200, 41)])
_TRUNK = 3  # Tokens of the probe's examples that get a pass of their own.
_UNVARIED = 7  # The tokens of the first example before those that `variant` changes.


def choose_forward(trainer: Any, enabled: bool, limits: Limits) -> Forward:
    """Probe a Trainer's model, and say in one line how it will be run."""
    args, module = trainer.args, trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    plain = Forward(module, args.device, sharded=is_sharded())
    obstacle = "" if enabled else "packing.enabled=false"
    if args.neftune_noise_alpha:
        obstacle = "NEFTune scales its noise by the length of a row"
    low_precision = has_low_precision(module, args)
    if args.torch_compile:
        forward, reason = plain, "args.torch_compile needs the model's own attention and head"
    else:
        with trainer.accelerator.autocast():
            forward, reason = probe(trainer.model, plain, not obstacle, limits.trunks, low_precision)
    if len(set(gather_object([(forward.kernel, forward.transform)]))) > 1:
        forward, reason = plain, "the ranks disagree on whether packing is exact"
    _fit_limits(limits, forward)
    if forward.kernel:
        size = f" of {limits.tokens} tokens" if limits.tokens else ""
        head = "" if forward.transform else "; the model's head is unusual, so it computes all logits"
        notes = head + (f"; {reason}" if reason else "")
        log.info("Fast path  packed rows%s, shared prefixes once, %s attention%s", size, forward.kernel, notes)
    else:
        log.info("Fast path  off, using padded batches: %s", obstacle or reason)
    return forward


def has_low_precision(module: nn.Module, args: Any) -> bool:
    has_16_bit_weights = any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in module.parameters())
    return bool(has_16_bit_weights or args.bf16 or args.fp16 or args.tf32)


def _fit_limits(limits: Limits, forward: Forward) -> None:
    """Allow for what happens only in long rows, which the probe cannot see."""
    limits.copies_keys = forward.kernel in (VARLEN, EFFICIENT)
    if (config := text_config(forward.module)) is None:
        return
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales queries by their index in the row.
        limits.alone_from = min(limits.alone_from, config.floor_scale // 2)
        limits.tokens = min(limits.tokens, config.floor_scale // 2)
    if forward.transform is None:
        limits.tokens = min(limits.tokens, 4 * chunk_size(config.vocab_size, forward.device))


def probe(model: nn.Module, plain: Forward, pack: bool, trunks: bool, low_precision: bool) -> tuple[Forward, str]:
    """The fastest exact way to run the model, and why a faster one was passed over."""
    module = plain.module
    if not hasattr(module, "get_output_embeddings") or module.get_output_embeddings() is None:
        return plain, "the model has no output head that transformers knows"
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            expected, transform = _plain_pass(model, plain)
            if expected is not None and not expected.isfinite().all():
                _refuse_overflow(module)
                return plain, "the model's own pass gives values that are not finite"
            padded = replace(plain, transform=transform)
            passed_over: list[str] = []
            head = module.get_output_embeddings()
            if transform and type(head) is nn.Linear and (fault := head_fault(head, transform, first_weight(module))):
                log.warning("Using the model's own head in place of the lean one (%s).", fault)
                padded = plain
            reason = "the model does not use its output head in the usual way" if expected is None else ""
            for kernel in _kernels(module, plain.device) if pack and not reason else ():
                assert expected is not None
                packed = replace(padded, kernel=kernel)
                if not (reason := _inexactness(model, packed, expected, trunks, low_precision)):
                    return packed, "; ".join(passed_over)
                passed_over.append(f"not {kernel}: {reason}")
            _check_causal(model, plain, low_precision)
            return padded, reason or "its attention layers cannot be replaced"
    finally:
        model.train(was_training)


def _items(vocabulary: int, variant: int = 0) -> list[Item]:
    """Three examples with two levels of shared prefix. `variant` changes only the first one's own tokens."""
    tokens = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, 20)
    prefix, middle = tokens[:4], tokens[4:6]
    first = [*prefix, *middle, vocabulary // 8 - 1, *(tokens[6:10] + variant)]
    examples = [first, [*prefix, *middle, *tokens[10:15]], [*prefix, vocabulary // 2, *tokens[15:]]]
    return to_items([{"input_ids": ids} for ids in examples])


def _plain_pass(model: nn.Module, plain: Forward) -> tuple[Tensor | None, LogitTransform | None]:
    """The hidden states that reach the head, and what the model does to its output, found by putting in _RAMP."""
    batch = pad_batch(_items(plain.vocabulary))
    seen: list[Tensor] = []

    def ramp(hidden: Tensor, own: Any) -> Tensor:
        seen.append(hidden)
        return _RAMP.to(plain.device)[:, None].repeat(1, plain.vocabulary)

    with plain.head_replaced(ramp, bypass_transform=False):
        logits = plain.call(model, batch)["logits"]
    if len(seen) != 1 or logits.dim() != 3:
        return None, None
    result = logits[0].cpu().double()
    scale, ceiling = (result[0, 0] / _RAMP[0]).item(), result[1, 0].item()
    transform = LogitTransform(float(f"{scale:.6g}"), ceiling if ceiling < scale * 2.0**29 else None)
    whole = result.shape == (len(_RAMP), plain.vocabulary)
    exact = whole and torch.allclose(transform(_RAMP.double())[:, None], result, rtol=1e-5, atol=1e-6)
    return _by_example([(batch, seen[0])]), transform if exact else None


def _check_causal(model: nn.Module, plain: Forward, low_precision: bool) -> None:
    """A model that sees the tokens that it must predict reaches a low loss and learns nothing."""
    logits = []
    for variant in (0, 1):
        with torch.random.fork_rng(devices=[]):
            batch = pad_batch(_items(plain.vocabulary, variant)[:1])
            logits.append(plain.call(model, batch)["logits"][0, :_UNVARIED].float())
    if distance(*logits) > (5e-2 if low_precision else 1e-4):
        raise UserError(
            f"This {plain.module.config.model_type} model's predictions depend on later tokens, so it cannot learn to "
            "predict them. Change model.name, or make its attention causal through model.config."
        )


def _refuse_overflow(module: Any) -> None:
    if compute_dtype(first_weight(module)) == torch.float16:
        raise UserError(
            f"This {module.config.model_type} model overflows in float16, as Gemma 3 does. Set model.dtype=float32 "
            "without args.fp16, or use a GPU with bf16."
        )


def _kernels(module: Any, device: torch.device) -> list[str]:
    """Fastest first."""
    config = text_config(module)
    if not module._can_set_attn_implementation():
        return []
    if config._attn_implementation == "eager":
        return ["eager"]
    drops_scores = any(value for name, value in vars(config).items() if "att" in name and "drop" in name)
    if drops_scores:
        return ["sdpa", "eager"]
    if not _has_sequence_kernels(device):
        return [*([TILED] if device.type == "cpu" else []), "sdpa", "eager"]
    has_flash = has_flash_attention(device, compute_dtype(first_weight(module)))
    return [*([VARLEN] if has_flash else []), EFFICIENT, "sdpa", "eager"]


def _has_sequence_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _inexactness(model: nn.Module, packed: Forward, expected: Tensor, trunks: bool, low_precision: bool) -> str:
    """Why this way of packing is not exact, or nothing if it is."""
    vocabulary = packed.vocabulary
    calls: list[Any] = []
    try:
        first, second = _packed_passes(model, packed, trunks, calls)
    except Unsupported as error:
        return str(error)
    except Exception as error:  # Layers that use the mask as a tensor fail in many ways, and all mean the same.
        if is_out_of_memory(error):
            raise
        log.debug("The packing probe failed", exc_info=True)
        return f"the model cannot run on a packed row ({type(error).__name__})"
    others = slice(len(_items(vocabulary)[0].ids), None)  # The examples that `variant` leaves alone.
    # Rounding cancels between two passes of one shape, so this sees leaks that the comparison below would miss.
    if not distance(first[others], second[others]) < (1e-2 if low_precision else 1e-5):
        return "examples in one row affect each other, as they do in recurrent or convolution layers"
    if not distance(first, expected) < (6e-2 if low_precision else 2e-4):
        return "a packed row gives other hidden states than its examples give alone"
    return "" if packed.kernel == "eager" else attention_fault(calls)  # Eager attention is the model's own.


def _packed_passes(model: nn.Module, packed: Forward, trunks: bool, calls: list[Any]) -> list[Tensor]:
    """The hidden states of both variants of the examples."""
    variants = [_items(packed.vocabulary, variant) for variant in (0, 1)]
    rows = [pack_row(items, start=_TRUNK if trunks else 0) for items in variants]
    shared = [pack_row(variants[0], stop=_TRUNK)] if trunks else []
    for trunk in shared:
        trunk.states, rows[0].trunk, rows[1].trunk = {}, trunk, trunk
    with packed.attention(), packed.head_replaced(lambda hidden, own: hidden):
        passes = [(row, packed.call(model, row, calls)["logits"][0]) for row in shared + rows]
    return [_by_example([*passes[: len(shared)], own]) for own in passes[len(shared) :]]


def _by_example(passes: list[tuple[Batch, Tensor]]) -> Tensor:
    """The hidden state that predicts each target, in an order that is the same for every layout."""
    states = torch.cat([hidden.float().cpu()[batch.sources] for batch, hidden in passes])
    return states[np.argsort(np.concatenate([batch.owners for batch, _ in passes]), kind="stable")]
