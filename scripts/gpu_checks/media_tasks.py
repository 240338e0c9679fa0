"""The same comparison as `text_tasks`, for pictures and speech. On a GPU, it also runs the loader's workers."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from gpu_checks.lab import Lab
from gpu_checks.outcome import Outcome, Skipped
from gpu_checks.text_tasks import BATCH, STEPS, compare

_VIT = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "intermediate_size": 1536}
_WHISPER = {"d_model": 384, "num_mel_bins": 80, "max_source_positions": 1500, "init_std": 0.02} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 4, "attention_heads": 6, "ffn_dim": 1536}.items()
}


def save_vit(folder: Path, toy: bool) -> list[dict[str, Any]]:
    """Returns its rows."""
    from tests.tasks import pictures

    pictures.save_model(folder)
    if not toy:
        torch.manual_seed(0)
        transformers.ViTModel(transformers.ViTConfig(**_VIT)).save_pretrained(folder)
        transformers.ViTImageProcessorPil().save_pretrained(folder)
    return pictures.rows(BATCH * STEPS, 0)


def save_whisper(folder: Path, toy: bool) -> list[dict[str, Any]]:
    """Returns its rows."""
    from tests.tasks import speech

    speech.save_whisper(folder)
    if not toy:
        config, generation = (
            transformers.AutoConfig.from_pretrained(folder, **_WHISPER),
            folder / "generation_config.json",
        )
        settings = generation.read_text()
        transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
        generation.write_text(settings)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    return speech.rows(BATCH * STEPS, 0)


def save_vision_language(folder: Path, family: str) -> list[dict[str, Any]]:
    """Returns its rows. It is tiny on any machine."""
    from tests.tasks import vision_models

    vision_models.save_model(folder, family)
    return vision_models.rows(BATCH * STEPS, 0)


def check_chats_about_pictures(lab: Lab, family: str) -> Outcome:
    rows = lab.run(save_vision_language, lab.folder / family, family)
    task = {"model.vision_tuning": "trained", "evaluation.max_new_tokens": 4}
    return compare(lab, task, lab.folder / family, rows)


def check_pictures(lab: Lab) -> Outcome:
    rows = lab.run(save_vit, lab.folder / "vit", lab.toy)
    return compare(lab, {"method": "classify_image"}, lab.folder / "vit", rows)


def check_speech(lab: Lab) -> Outcome:
    if not all(map(find_spec, ("soundfile", "soxr", "jiwer"))):
        raise Skipped("the audio extra is not installed")
    rows = lab.run(save_whisper, lab.folder / "whisper", lab.toy)
    return compare(lab, {"method": "transcribe", "trainer.language": "en"}, lab.folder / "whisper", rows)


CHECKS = {"tasks/classify_image": check_pictures, "tasks/transcribe": check_speech} | {
    f"tasks/{family}": partial(check_chats_about_pictures, family=family) for family in ("qwen2_vl", "gemma3")
}
