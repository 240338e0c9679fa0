"""Load the tokenizer, with the chat template and the tokens that the config asks for."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hftrain.chat.template import ChatTemplate
from hftrain.chat.tokens import own_prefix
from hftrain.config.schema import ModelConfig
from hftrain.config.section import Target
from hftrain.config.targets import bind
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.models.kinds import ModelKind
from hftrain.models.source import adapter_base, model_file, model_json, resolve_model
from hftrain.models.vision_language import processor_source

# For base models: ordinary words, and the EOS that the model already knows.
DEFAULT_TEMPLATE = """\
{%- if tools %}{{ 'Tools:\\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize }}{{ ':\\n' }}{{ message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '\\n' if message.content or not loop.first }}Call: {{ call.function | tojson }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""
_CONTROL_STRING = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")


@dataclass
class LoadedTokenizer:
    tokenizer: Any
    new_token_ids: list[int]
    """Tokens that the model has not learnt."""
    has_default_template: bool
    processor: Any = None
    source: ModelConfig | None = None


def load_for_kind(kind: ModelKind, model: ModelConfig, own: Target | None, to_train: bool) -> LoadedTokenizer:
    """The tokenizer, or else the processor and any tokenizer in it."""
    if not kind.processor_class:
        template = _processors_template(model) if kind.sees_pictures else None
        loaded = load_tokenizer(model, own, to_train and kind.continues_text, kind.reads_source, template)
        return replace(loaded, source=model)
    if own or not model.name or model.new_tokens or model.chat_template:
        raise UserError(
            "This method takes its processor from model.name, as it is. Remove tokenizer._target_, model._target_, "
            "model.new_tokens and model.chat_template."
        )
    processor = _processor(kind.processor_class, model)
    return LoadedTokenizer(getattr(processor, "tokenizer", None), [], False, processor, model)


def _processors_template(model: ModelConfig) -> str | None:
    """Older models keep it in a file that only the processor reads, and the tokenizer may have another, or none."""
    name, revision = processor_source(model)
    return model_json(name, "chat_template.json", revision).get("chat_template")


def _processor(auto_class: str, model: ModelConfig) -> Any:
    import transformers

    name, revision = resolve_model(str(model.name)), model.revision
    if not any(model_file(name, file, revision) for file in ("preprocessor_config.json", "processor_config.json")):
        name, revision = adapter_base(name, revision) or name, None
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(name, revision=revision, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"model.name: cannot load the processor of '{name}': {str(error).strip().splitlines()[0]}\n"
            "Name a model that was saved with its processor, and with a tokenizer if it writes text."
        ) from error


def load_tokenizer(
    model: ModelConfig,
    own: Target | None = None,
    needs_template: bool = False,
    plain_tokens: bool = False,
    template: str | None = None,
) -> LoadedTokenizer:
    """`own` is `tokenizer._target_`. With `needs_template`, a tokenizer without a chat template gets a plain one.

    With `plain_tokens`, new tokens are text, such as a character that the vocabulary lacks, so decoding keeps them.
    """
    if own:
        tokenizer = bind(own, "tokenizer")()
    elif model.name:
        tokenizer = _from_pretrained(model.name, "model.name", model.revision, model.trust_remote_code)
    else:
        raise UserError("Text data needs a tokenizer. Set model.name or tokenizer._target_.")

    if template:
        tokenizer.chat_template = template
    new_tokens = (_add_plain if plain_tokens else _add)(tokenizer, model.new_tokens)
    if model.chat_template:
        new_tokens += _replace_template(
            tokenizer,
            *_read_template(model.chat_template, model.trust_remote_code),
            for_tools=model.template_tokens == "all",
        )
    if gets_default := bool(needs_template and not tokenizer.chat_template and tokenizer.eos_token):
        tokenizer.chat_template = ("{{- bos_token }}\n" if own_prefix(tokenizer) else "") + DEFAULT_TEMPLATE
    if tokenizer.pad_token is None:
        # Labels come from positions in the text, never from a token's id, so EOS is safe as padding.
        if (pad := tokenizer.eos_token or tokenizer.unk_token) is None:
            new_tokens.append(pad := "<|pad|>")
        tokenizer.add_special_tokens({"pad_token": pad})
    return LoadedTokenizer(tokenizer, sorted(set(tokenizer.convert_tokens_to_ids(new_tokens))), gets_default)


def _from_pretrained(name: str, key: str, revision: str | None, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    name = resolve_model(name)
    try:
        if not Path(name, "tokenizer_config.json").is_file() and Path(name).is_dir() and (base := adapter_base(name)):
            name, revision = base, None
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        remedy = "Check the name; for a private or gated model, run 'hf auth login'."
        if "trust_remote_code" in str(error):
            remedy = "If you trust the code in its repository, set model.trust_remote_code=true."
        raise UserError(f"{key}: cannot load the tokenizer of '{name}': {str(error).strip()}\n{remedy}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # What transformers builds when the files are missing.
        raise UserError(f"{key}: '{name}' has no tokenizer files. Save its tokenizer there, or set tokenizer._target_.")
    return tokenizer


def _read_template(value: str, trust_remote_code: bool) -> tuple[Any, list[Any]]:
    """The template, and the added tokens of the model that it comes from."""
    if "{{" in value or "{%" in value:
        return value, []
    path = Path(value).expanduser()
    if path.is_file():
        return path.read_text(encoding="utf-8-sig", errors="replace"), []
    if path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
        raise UserError(f"model.chat_template: the file {value} does not exist.")
    donor = _from_pretrained(value, "model.chat_template", None, trust_remote_code)
    if not donor.chat_template:
        raise UserError(f"model.chat_template: '{value}' has no chat template. Name a chat model or a Jinja file.")
    return donor.chat_template, [token for token in donor.added_tokens_decoder.values() if token.content.strip()]


def _replace_template(tokenizer: Any, template: Any, donors_tokens: list[Any], for_tools: bool) -> list[str]:
    """Set the template, add the control tokens that it needs, and return those that the model has not learnt."""
    try:
        own = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        learnt = own.sample + (own.samples() if for_tools else "") if own else ""
    except UserError:  # A broken template is a good reason to replace it.
        learnt = ""
    tokenizer.chat_template = template
    swapped = ChatTemplate(tokenizer)
    sample = swapped.sample
    missing: list[str] = []
    for text in (swapped.sample, swapped.samples() if for_tools else ""):
        _add(tokenizer, lacking := sorted(set(_CONTROL_STRING.findall(text)) - tokenizer.get_vocab().keys()))
        sample, missing = sample + text, missing + lacking
    if for_tools:  # Tokens such as <tool_call> look like any other text, but their own model says what they are.
        vocabulary = tokenizer.get_vocab()
        tokenizer.add_tokens(
            others := [t for t in donors_tokens if t.content in sample and t.content not in vocabulary]
        )
        missing += [token.content for token in others]
    if missing:
        log.info("Added the chat template's control tokens to the vocabulary, to be trained: %s", " ".join(missing))
    used = (token for token in tokenizer.get_added_vocab() if token in sample and token.strip())
    return missing + [t for t in used if t not in learnt and t not in (tokenizer.bos_token, tokenizer.eos_token)]


def _add(tokenizer: Any, tokens: list[str]) -> list[str]:
    if any(not token.strip() for token in tokens):
        raise UserError("model.new_tokens has a blank token. Remove it.")
    if tokens:
        tokenizer.add_tokens(tokens, special_tokens=True)
    return list(tokens)


def _add_plain(tokenizer: Any, typed: list[str]) -> list[str]:
    from transformers import AddedToken

    tokens = [token.replace("\\n", "\n").replace("\\t", "\t") for token in typed]  # As a shell passes them.
    if any(not token.strip(" ") for token in tokens):
        raise UserError("model.new_tokens has a blank token. Remove it.")
    if tokens:  # Normalising would turn a line break into a space before the token is looked for.
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in tokens])
    return tokens
