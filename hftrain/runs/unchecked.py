"""Checkpoints without checksums, from format 1 or a plain Trainer. Each file's own format is all there is to check."""

import json
import zipfile
from pathlib import Path

from safetensors import safe_open

WEIGHTS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "base_model.safetensors")
_PARTS = {
    "trainer_state.json": ["trainer_state.json"],
    "the weights file": [*WEIGHTS, "global_step*/*model_states.pt", "pytorch_model_fsdp*"],
    "the optimizer state": ["optimizer*", "global_step*/*optim_states.pt"],
    "scheduler.pt": ["scheduler.pt", "global_step*"],
    "the random state": ["rng_state*.pth"],
}
_TORCH_FILES = ("*optim*", "*model*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args.bin")


def why_plain_is_broken(checkpoint: Path) -> str | None:
    """A plain Trainer writes no manifest, so look for each part."""
    for part, patterns in _PARTS.items():
        if not any(any(checkpoint.glob(pattern)) for pattern in patterns):
            return f"{part} is missing"
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file() and not is_readable(path):
            return f"{path.relative_to(checkpoint)} is cut short or damaged"
    return None


def is_readable(path: Path) -> bool:
    """Whether a file is valid in its format. torch.save's zip files have checksums; safetensors' numbers have none."""
    with path.open("rb") as file:
        try:
            if path.name == "trainer_state.json":
                from transformers import TrainerState

                TrainerState.load_from_json(str(path))
            elif path.suffix == ".json":
                json.load(file)
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix in (".pt", ".pth", ".bin") and any(map(path.match, _TORCH_FILES)):
                with zipfile.ZipFile(file) as archive:
                    return archive.testzip() is None and _torch_can_open(path)
        except (ImportError, MemoryError):
            raise
        except Exception:  # A damaged header makes these readers fail in many ways.
            return False
    return True


def _torch_can_open(path: Path) -> bool:
    """torch's zip reader checks some fields that Python's ignores."""
    import torch

    try:
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Other errors are about the objects inside, whose checksums were right.
        return "PytorchStreamReader" not in str(error)
    return True
