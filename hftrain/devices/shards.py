"""This rank's part of a model's weights, under any engine, and copies of it that are kept in checkpoints."""

from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from hftrain.errors import UserError


def drop_gathered(model: Any) -> None:
    """Let go of whole weights that were gathered from the parts, so that the next pass reads the parts again."""
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    for parameter in model.parameters():
        if hasattr(parameter, "ds_tensor"):
            parameter.ds_active_sub_modules.clear()
            parameter.partition()


def state_file(checkpoint: str | Path, name: str, model: nn.Module, args: Any) -> Path:
    """One file for whole weights, which any number of ranks can read; one for each rank for sharded ones."""
    sharded = any(hasattr(weight, "ds_tensor") or hasattr(weight, "to_local") for weight in model.parameters())
    part = f"-{args.process_index}-of-{args.world_size}" if sharded else ""
    return Path(checkpoint, f"{name}{part}.safetensors")


def save_parts(parts: list[Tensor], name: str, model: nn.Module, args: Any, step: int) -> None:
    path = state_file(Path(args.output_dir, f"checkpoint-{step}"), name, model, args)
    if args.should_save or path.stem != name:
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({str(at): part.to("cpu", copy=True) for at, part in enumerate(parts)}, path)


def load_parts(parts: list[Tensor], name: str, model: nn.Module, args: Any) -> bool:
    """Fill `parts` from the checkpoint that the run resumes from. False if it has no such state."""
    path = state_file(args.resume_from_checkpoint, name, model, args)
    if not path.is_file():
        if any(path.parent.glob(f"{name}*.safetensors")):
            raise UserError(f"{path} is missing. Resume with the engine and the number of processes that saved it.")
        return False
    with safetensors.safe_open(path, "pt") as saved:
        for at, part in enumerate(parts):
            part.copy_(saved.get_tensor(str(at)))
    return True
