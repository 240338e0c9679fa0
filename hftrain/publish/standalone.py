"""Turn a run or any checkpoint into a model that needs no PEFT and no base model, checked against its source."""

import shutil
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.errors import UserError, missing_extra
from hftrain.models.source import make_config_loadable
from hftrain.publish.base_copy import add_base_if_needed
from hftrain.publish.final import describe
from hftrain.publish.model_files import WEIGHT_FILES, copy_model, matching, read_json, remove_local_paths, replacing
from hftrain.publish.verify import PROBE_TEXT, ExportError, check_reloads, load_tokenizer, probe_logits, stop_ids
from hftrain.runs import checkpoints
from hftrain.runs.folder import CONFIG, is_run, read_config, read_state

TOLERANCE = 1e-3  # Of the largest logit. Merging in float32 only reorders sums, which costs about 1e-5.


def find_weights(path: Path) -> Path:
    """The folder to export: a run's final/, or else its newest checkpoint, or the folder itself."""
    if is_run(path):
        if (path / "final").is_dir():
            return path / "final"
        chosen = read_state(path).get("final_checkpoint")
        if not (found := path / chosen if chosen else checkpoints.newest_whole(path)):
            raise UserError(f"The run {path} has no final model and no whole checkpoint yet. Train it further first.")
        log.warning("%s has no final/, so %s is exported.", path, found.name)
        path = found
    if not (matching(path, WEIGHT_FILES) or (path / "latest").is_file()):
        problem = "holds no weights" if path.is_dir() else "is not a folder"
        raise UserError(f"{path} {problem}. Give a run's output_dir, or one of its checkpoint folders.")
    if (path / checkpoints.MANIFEST).is_file() and (damage := checkpoints.why_broken(path)):
        raise UserError(f"{path} is damaged: {damage}. Export another checkpoint.")
    return path


def export_standalone(source: Path, destination: Path, merge: bool, dtype: str | None, trust_remote_code: bool) -> None:
    run_dir = source.absolute().parent
    config = _config_of_run(run_dir) if is_run(run_dir) else _guess_config(source)
    config.model.trust_remote_code |= trust_remote_code
    is_adapter = (source / "adapter_config.json").is_file()
    rewrite = bool(dtype) or (is_adapter and merge)
    if rewrite and config.model.target:
        raise UserError("A model from model._target_ is exported only as it was saved. Add --adapter, drop --dtype.")
    if is_adapter and merge and config.peft.name == "qlora":
        log.warning(
            "The adapter was trained on 4-bit weights and is merged into the original ones. Evaluate the result."
        )
    with replacing(destination) as folder:
        copy_model(source, folder)
        make_config_loadable(folder)
        if not matching(folder, WEIGHT_FILES):
            _gather_zero_shards(source, folder)
        check_reloads(folder, source, config)
        if rewrite:
            _rewrite(folder, config, dtype or "float32")
        else:
            add_base_if_needed(folder, config)
        if not config.model.target:
            _check_tokens(source, folder, config.model.trust_remote_code)
        if is_run(run_dir):
            describe(folder, run_dir, config, _step(source, run_dir))


def _rewrite(folder: Path, config: Config, dtype: str) -> None:
    """Replace the folder's weights with merged or converted ones."""
    import torch

    from hftrain.models.load import load_trained, merged

    kind, trust = config.method.model, config.model.trust_remote_code
    tokenizer = load_tokenizer(folder, trust)
    model = load_trained(folder, kind, trust)
    source = expected = probe_logits(model, tokenizer)
    if hasattr(model, "merge_and_unload"):
        model = merged(model)
        _check_logits(probe_logits(model, tokenizer), source, "the merged model")
    if dtype != "float32":
        for weight in model.parameters():
            weight.data = weight.data.to(getattr(torch, dtype)).float()
        expected = probe_logits(model, tokenizer)
    stopping = (folder / "generation_config.json").read_bytes() if stop_ids(folder) else None
    for path in matching(folder, (*WEIGHT_FILES, "adapter_config.json")):
        path.unlink()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    for path in matching(folder, WEIGHT_FILES):  # safetensors lets only the owner read them, which a server is not.
        shutil.copymode(folder / "config.json", path)
    if stopping:
        (folder / "generation_config.json").write_bytes(stopping)
    remove_local_paths(folder)
    make_config_loadable(folder)
    del model
    reloaded = probe_logits(load_trained(folder, kind, trust), tokenizer)
    _check_logits(reloaded, expected, "the reloaded model")
    log.info("Logits differ from the source's by at most %.1e, in %s.", (reloaded - source).abs().max(), dtype)


def _check_logits(found: Any, expected: Any, subject: str) -> None:
    difference = (found - expected).abs().max().item()
    if not difference <= TOLERANCE * expected.abs().max().item():
        raise ExportError(
            f"The logits of {subject} differ from the source's by {difference:.3g}, so nothing was exported. "
            "--adapter exports an adapter without merging it."
        )


def _check_tokens(source: Path, folder: Path, trust_remote_code: bool) -> None:
    def facts(path: Path) -> dict[str, Any]:
        tokenizer = load_tokenizer(path, trust_remote_code)
        found: dict[str, Any] = {"stop ids": stop_ids(path) if stop_ids(source) else None}
        if tokenizer is not None:
            found["vocabulary"] = tokenizer.get_vocab(), tokenizer(PROBE_TEXT)["input_ids"], tokenizer.eos_token_id
            found["chat template"] = tokenizer.chat_template
        return found

    expected, found = facts(source), facts(folder)
    for name in expected:
        if found.get(name) != expected[name]:
            raise ExportError(f"Nothing was exported: the copy does not have the source's {name}.")
    if "vocabulary" not in expected:
        log.warning("%s holds no tokenizer, so the export has none.", source)
    elif same := [name for name in expected if expected[name]]:
        log.info("The same as the source's: %s.", ", ".join(same))


def _gather_zero_shards(source: Path, folder: Path) -> None:
    """A plain Trainer's ZeRO-3 checkpoint may hold its weights only as shards."""
    from safetensors.torch import save_file

    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    except ImportError as error:
        raise missing_extra("Reading ZeRO's shards", "deepspeed") from error
    weights = get_fp32_state_dict_from_zero_checkpoint(str(source))
    name = "model.safetensors"
    if (source / "adapter_config.json").is_file():
        name = "adapter_model.safetensors"
        weights = {key.replace(".default.", "."): value for key, value in weights.items() if ".default." in key}
    save_file({key: value.clone() for key, value in weights.items()}, folder / name, metadata={"format": "pt"})


def _config_of_run(run_dir: Path) -> Config:
    try:
        return Config.model_validate(read_config(run_dir))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{run_dir / CONFIG} is damaged at '{'.'.join(map(str, first['loc']))}': {first['msg']}. Correct it, or "
            "run the training command again, which writes it anew."
        ) from error


def _guess_config(source: Path) -> Config:
    """For a checkpoint that hftrain did not write."""
    adapter = read_json(source / "adapter_config.json")
    described = f"{read_json(source / 'config.json').get('architectures')} {adapter.get('auto_mapping')}"
    if not (adapter or (source / "config.json").is_file()):
        raise UserError(f"{source} has no config.json and belongs to no run, so its kind of model is unknown.")
    config = Config.model_validate({})
    if "ForSequenceClassification" in described or adapter.get("task_type") == "SEQ_CLS":
        config.method.model = "sequence_classification"
    elif "ForMaskedLM" in described:
        config.method.model = "masked_lm"
    return config


def _step(source: Path, run_dir: Path) -> int | None:
    name = read_state(run_dir).get("final_checkpoint") if source.name == "final" else source.name
    step = str(name).rpartition("-")[2]
    return int(step) if step.isdigit() else None
