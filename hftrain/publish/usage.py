"""The card's snippet: imports, loading and one use, in three paragraphs that need no hftrain."""

import json
from pathlib import Path

from hftrain.config.schema import ModelConfig
from hftrain.models.kinds import ModelKind
from hftrain.publish.model_files import TOKENIZER_FILES, matching, read_json
from hftrain.publish.privacy import scrub


def name_line(name: str) -> str:
    return f"name = {json.dumps(name, ensure_ascii=False)}"


def snippet(folder: Path, name: str, kind: ModelKind, settings: ModelConfig, system: str | None) -> str:
    """Code for the model in `folder`, which its user reaches as `name`."""
    if settings.target:
        return _for_own_module(folder, name, settings)
    auto_class = kind.auto_class
    trust = ", trust_remote_code=True" if settings.trust_remote_code else ""
    if kind.used_as_pipeline:
        load = f'{name_line(name)}\nmodel = pipeline("{kind.pipeline_tag}", name{trust})'
        return f"from transformers import pipeline\n\n{load}\n\n{kind.usage({}, False, system)}"
    if kind.loader:
        package, _, loader = kind.loader.rpartition(".")
        load = f"{name_line(name)}\nmodel = {loader}(name{trust})"
        use = kind.usage(read_json(folder / "config.json"), False, system)
        return f"from {package} import {loader}\n\n{load}\n\n{use}".rstrip()
    classes, imports, lines = {auto_class}, [], [name_line(name)]
    if has_tokenizer := bool(matching(folder, TOKENIZER_FILES)):
        classes.add("AutoTokenizer")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
    if (folder / "adapter_config.json").is_file():
        has_task = kind.peft_task and not (
            kind.continues_text and read_json(folder / "adapter_config.json").get("auto_mapping")
        )
        peft_class = auto_class.replace("Auto", "AutoPeft") if has_task else "AutoPeftModel"
        imports.append(f"from peft import {peft_class}")
        classes.remove(auto_class)
        # PEFT loads the base model with its own config and stop ids, so whatever was trained differently is named.
        options = "".join(f", {key}={value!r}" for key, value in scrub(settings.config).items())
        if kind.new_head:
            classes.add("AutoConfig")
            lines.append(f"trained = AutoConfig.from_pretrained(name{trust})")
            options += ", id2label=trained.id2label, pad_token_id=trained.pad_token_id, ignore_mismatched_sizes=True"
        lines.append(f"model = {peft_class}.from_pretrained(name{options}{trust})")
        if (folder / "generation_config.json").is_file():
            classes.add("GenerationConfig")
            lines.append("model.generation_config = GenerationConfig.from_pretrained(name)")
    else:
        lines.append(f"model = {auto_class}.from_pretrained(name{trust})")
    if classes:
        imports.append(f"from transformers import {', '.join(sorted(classes))}")
    use = kind.usage(read_json(folder / "config.json"), bool(matching(folder, ("chat_template.*",))), system)
    return "\n\n".join(filter(None, ["\n".join(imports), "\n".join(lines), use if has_tokenizer else ""]))


def _for_own_module(folder: Path, name: str, settings: ModelConfig) -> str:
    target, options = settings.target or "", scrub(settings.options)
    if "'_target_'" in repr(options):
        imports, build = ["from hydra.utils import instantiate"], f"instantiate({ {'_target_': target} | options })"
    else:
        parts = target.split(".")  # The import ends at the first class, since the target may be one of its methods.
        split = next((index for index, part in enumerate(parts) if index and part[0].isupper()), len(parts) - 1)
        imports = [f"from {'.'.join(parts[:split])} import {parts[split]}"]
        build = f"{'.'.join(parts[split:])}({', '.join(f'{key}={value!r}' for key, value in options.items())})"
    if (folder / "adapter_config.json").is_file():
        imports.append("from peft import PeftModel")
        load = "model = PeftModel.from_pretrained(model, name)"
    elif (folder / "config.json").is_file():
        load = "model = type(model).from_pretrained(name)"
    else:
        imports.append("from safetensors.torch import load_model")
        load = 'load_model(model, f"{name}/model.safetensors")'
    return "\n".join([*imports, "", name_line(name), f"model = {build}", load])
