"""What training will need of the device's memory, and the token budget that follows from it."""

from typing import Any

import psutil
import torch
from torch import nn

from hftrain.batching.savings import CPU_TOKEN_BUDGET

_GPU_TOKEN_BUDGET = 16384
_SMALLEST_BUDGET = 128


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def parameter_count(parameter: Any) -> int:
    """The full size, also of a ZeRO-3 shard or of 4-bit weights."""
    quantised = getattr(parameter, "quant_state", None)
    return quantised.shape.numel() if quantised is not None else getattr(parameter, "ds_numel", parameter.numel())


def activation_bytes_per_token(model_config: Any, element_size: int, checkpointing: bool, lean: bool = False) -> int:
    """What a transformer keeps for backward: per layer, about ten hidden-size and four (or two) MLP-size vectors."""
    config = model_config.get_text_config()
    hidden = getattr(config, "hidden_size", 1024)
    layers = getattr(config, "num_hidden_layers", 1)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    per_layer = 10 * hidden + (2 if lean else 4) * inner * (getattr(config, "num_experts_per_tok", None) or 1)
    return element_size * (layers * hidden + 2 * per_layer if checkpointing else layers * per_layer)


def token_budget(model: nn.Module, args: Any, shards: int) -> int:
    """The power of two that fits half of what gradients and Adam will leave free, up to what still adds speed."""
    largest = CPU_TOKEN_BUDGET if args.device.type == "cpu" else _GPU_TOKEN_BUDGET
    if not hasattr(config := getattr(model, "config", None), "get_text_config"):
        return largest
    trainable = sum(parameter_count(parameter) for parameter in model.parameters() if parameter.requires_grad)
    offloaded = args.deepspeed_plugin and args.deepspeed_plugin.hf_ds_config.is_offload()
    free = free_memory(args.device)
    if args.device.type == "cpu":  # A resume is bit-identical only with the same budget, so other programs don't count.
        free = psutil.virtual_memory().total - sum(parameter.nbytes for parameter in model.parameters())
    room = (free - (0 if offloaded else 12 * trainable // shards)) // 2
    per_token = activation_bytes_per_token(config, 2 if args.bf16 or args.fp16 else 4, args.activation_checkpointing)
    fitting = max(room // per_token, _SMALLEST_BUDGET)
    return min(largest, 1 << (fitting.bit_length() - 1))
