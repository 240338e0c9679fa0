"""The card's snippet: imports, loading and one use, in three paragraphs that need no hftrain."""

import json
from pathlib import Path

from hftrain.config.schema import Config
from hftrain.models.source import KINDS
from hftrain.publish.model_files import TOKENIZER_FILES, matching, read_json
from hftrain.publish.privacy import scrub

_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_CHAT = """\
messages = [{system}{{"role": "user", "content": "Hello!"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
"""
_COMPLETE = """\
inputs = tokenizer("Once upon a time", return_tensors="pt", return_token_type_ids=False)
"""
_CLASSIFY = """\
logits = model(**tokenizer("Your text", return_tensors="pt")).logits[0]
print(model.config.id2label[logits.argmax().item()])"""
_SCORE = """\
print(model(**inputs).logits[0, 0].item())"""
_CHAT_TO_SCORE = """\
messages = [{system}{{"role": "user", "content": "Hello!"}}, {{"role": "assistant", "content": "Hi!"}}]
inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
"""
_FILL_MASK = """\
inputs = tokenizer(f"The sky is {tokenizer.mask_token}.", return_tensors="pt")
logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]
print(tokenizer.decode(logits.argmax(-1)))"""


def name_line(name: str) -> str:
    return f"name = {json.dumps(name, ensure_ascii=False)}"


def snippet(folder: Path, name: str, config: Config) -> str:
    """Code for the model in `folder`, which its user reaches as `name`."""
    if config.model.target:
        return _for_own_module(folder, name, config)
    auto_class = KINDS[config.method.model][0]
    trust = ", trust_remote_code=True" if config.model.trust_remote_code else ""
    classes, imports, lines = {auto_class}, [], [name_line(name)]
    if has_tokenizer := bool(matching(folder, TOKENIZER_FILES)):
        classes.add("AutoTokenizer")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
    if (folder / "adapter_config.json").is_file():
        peft_class = "AutoPeftModel" if config.method.model == "masked_lm" else auto_class.replace("Auto", "AutoPeft")
        imports.append(f"from peft import {peft_class}")
        classes.remove(auto_class)
        # PEFT loads the base model with its own config and stop ids, so whatever was trained differently is named.
        options = "".join(f", {key}={value!r}" for key, value in scrub(config.model.config).items())
        if config.method.model == "sequence_classification":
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
    paragraphs = ["\n".join(imports), "\n".join(lines)]
    return "\n\n".join([*paragraphs, _use(folder, config)] if has_tokenizer else paragraphs)


def _use(folder: Path, config: Config) -> str:
    chats = bool(matching(folder, ("chat_template.*",)))
    prompt = config.data.system
    system = json.dumps({"role": "system", "content": prompt}, ensure_ascii=False) + ", " if prompt else ""
    if config.method.model == "causal_lm":
        return (_CHAT.format(system=system) if chats else _COMPLETE) + _GENERATE
    if config.method.model == "masked_lm":
        return _FILL_MASK
    if len(read_json(folder / "config.json").get("id2label", {})) == 1:
        return (_CHAT_TO_SCORE.format(system=system) if chats else _COMPLETE) + _SCORE
    return _CLASSIFY


def _for_own_module(folder: Path, name: str, config: Config) -> str:
    target, options = config.model.target or "", scrub(config.model.options)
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
