"""The card's snippet: imports, loading and one use, in three paragraphs that need no hftrain."""

import json
from pathlib import Path

from hftrain.config.schema import Config
from hftrain.publish.files import TOKENIZER_FILES, WEIGHT_FILES, matching, read_json
from hftrain.publish.privacy import scrub

AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "sequence_classification": "AutoModelForSequenceClassification",
    "masked_lm": "AutoModelForMaskedLM",
}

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
    auto_class = AUTO_CLASSES[config.method.model]
    trust = ", trust_remote_code=True" if config.model.trust_remote_code else ""
    classes, imports, lines = {auto_class}, [], [name_line(name)]
    if has_tokenizer := bool(matching(folder, TOKENIZER_FILES)):
        classes.add("AutoTokenizer")
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
    if (folder / "adapter_config.json").is_file():
        imports.append(f"from peft import {auto_class.replace('Auto', 'AutoPeft')}")
        lines.append(f"model = {auto_class.replace('Auto', 'AutoPeft')}.from_pretrained(name{trust})")
        classes.remove(auto_class)
        if (folder / "generation_config.json").is_file():  # PEFT would keep the base model's stop ids.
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
    prompt = getattr(config.data, "system", None)
    system = json.dumps({"role": "system", "content": prompt}, ensure_ascii=False) + ", " if prompt else ""
    if config.method.model == "causal_lm":
        return (_CHAT.format(system=system) if chats else _COMPLETE) + _GENERATE
    if config.method.model == "masked_lm":
        return _FILL_MASK
    if len(read_json(folder / "config.json").get("id2label", {})) == 1:
        return (_CHAT_TO_SCORE.format(system=system) if chats else _COMPLETE) + _SCORE
    return _CLASSIFY


def _for_own_module(folder: Path, name: str, config: Config) -> str:
    module, _, builder = (config.model.target or "").rpartition(".")
    options = ", ".join(f"{key}={value!r}" for key, value in scrub(config.model.options).items())
    weights = matching(folder, WEIGHT_FILES)[0].name
    if weights.endswith(".safetensors"):
        library, load = "from safetensors.torch import load_model", f'load_model(model, f"{{name}}/{weights}")'
    else:
        library, load = "import torch", f'model.load_state_dict(torch.load(f"{{name}}/{weights}"))'
    return f"from {module} import {builder}\n{library}\n\n{name_line(name)}\nmodel = {builder}({options})\n{load}"
