"""Compose the config with Hydra: defaults, method, adapter, the user's file, the recipe, then overrides."""

import os.path
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from hftrain.config.credentials import (
    mask_credentials,
    redact_line,
    redact_urls,
    refuse_removed_secrets,
    secret_in_text,
)
from hftrain.config.defaults import Request, defaults_version, history
from hftrain.config.folders import choose_folder
from hftrain.config.groups import GROUPS, choices, defines_own_method, own_file_wins
from hftrain.config.identity import default_output_dir
from hftrain.config.other_tools import TOOLS, tool_of
from hftrain.config.overrides import hydra_value, key_of, quote
from hftrain.config.paths import CONFIG_DIR
from hftrain.config.roles import goes_with_the_model
from hftrain.config.schema import Config
from hftrain.config.urls import is_url
from hftrain.config.validate import require_data, validate
from hftrain.config.yaml_text import TextKeepingSource, read_yaml
from hftrain.config.yaml_text import to_yaml as to_yaml
from hftrain.console import log
from hftrain.errors import UserError, did_you_mean


class _WinningSource(TextKeepingSource):
    """Those of the user's files that come before hftrain's own."""

    @staticmethod
    def scheme() -> str:
        return "hftrain-first"

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return own_file_wins(group, name)


@contextmanager
def started_hydra() -> Iterator[Any]:
    with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
        hydra: Any = GlobalHydra.instance().hydra
        if Path("cfgs").is_dir():  # Hydra then has a `hydra.searchpath` too, and so reads its path again.
            SourcesRegistry.instance().register(_WinningSource)
            hydra.config_loader.get_search_path().prepend(
                "own", f"{_WinningSource.scheme()}://{Path('cfgs').absolute()}"
            )
        yield hydra


def _own_folder(config: Config, request: Request) -> str:
    return choose_folder(config, lambda reading: reading.output_dir or default_output_dir(reading, request))


def load_config(argv: Sequence[str]) -> Config:
    """The checked config of a run, from `[FILE.yaml] key=value ...`."""
    config = compose_config(argv, _own_folder)
    require_data(config)
    return config


def compose_config(argv: Sequence[str], folder: Callable[[Config, Request], str]) -> Config:
    """The same, but it need not name any data. `folder` gives its output_dir."""
    overrides = hydra_overrides(argv)
    try:
        with started_hydra():
            return from_composed(compose("config", overrides), overrides, folder)
    except OverrideParseException as error:
        word = redact_line(error.override.lstrip("+"))
        raise UserError(
            f"Cannot read the override {word!r}. Write key=value, and put a value with "
            """special characters in two kinds of quotes: 'key="some, text"'."""
        ) from None
    except MissingConfigException as error:
        raise UserError(str(error).split("\n\nConfig search path")[0]) from error
    except HydraException as error:
        hint = "\nWrite \\${ for a literal ${." if isinstance(error.__cause__, GrammarParseError) else ""
        raise UserError(redact_urls(f"{error} {error.__cause__ or ''}".strip()) + hint) from None


def from_composed(composed: DictConfig, overrides: Sequence[str], folder: Callable[[Config, Request], str]) -> Config:
    """The checked config, with the defaults that the run in its folder started with."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(
            f"{error.full_key}: {str(error).splitlines()[0]}. Set it, or write \\${{ for a literal ${{."
        ) from error
    mask_credentials(values)
    # The others are refused where they are used, so that `evaluate` does not ask for a hook's password.
    refuse_removed_secrets(values, only=goes_with_the_model)
    config = validate(values)
    from_file: Any = OmegaConf.to_container(ConfigStore.instance().load("hftrain_user_file.yaml").node)
    request = Request.of(config, from_file, overrides)
    config.output_dir = folder(config, request)
    version = defaults_version(config)
    if problem := secret_in_text(values):
        if version > 1:
            raise UserError(
                f"{problem}. This setting is trained on or saved with the model, so the secret would be stored. "
                "Take it out; a placeholder such as hf_... is fine."
            )
        log.warning("%s, and this run has been trained with it. Replace that secret.", problem)
    config = config if version == len(history()) else validate(request.under(version, config))
    _keep_a_given_rate(config, from_file, overrides)
    return config


def _keep_a_given_rate(config: Config, from_file: dict[str, Any], overrides: Sequence[str]) -> None:
    """A rate under `method` wins even if it equals the method's own. In a copy of a whole config, nobody chose it."""
    rate = getattr(config.method, config.rate_key)
    typed = {name.removeprefix("method.") for name in overridden_keys(overrides) if name.startswith("method.")}
    for given in (typed, set(from_file.get("method") or ())):
        is_whole_config = given >= {"full_learning_rate", "adapter_learning_rate", "model"}
        if rate and config.rate_key in given and not is_whole_config:
            config.args.setdefault("learning_rate", rate)


def hydra_overrides(argv: Sequence[str], sweep: bool = False) -> list[str]:
    """Register the defaults and the user's file with Hydra, and return overrides that need no `+`."""
    words = list(argv)
    from_file = _own_file(Path(words.pop(0))) if words and _is_file(words[0]) else {}
    overrides = [_rewrite(word, sweep) for word in words]
    chosen = dict(word.split("=", 1) for word in overrides if word.split("=")[0] in GROUPS)
    for group in GROUPS:
        entry = from_file.get(group)
        name = entry.get("name") if isinstance(entry, dict) else entry
        replaced = name is not None and chosen.get(group, name) != name
        if replaced or not isinstance(entry, dict):
            from_file.pop(group, None)
        if replaced and group == "method":
            from_file.pop("trainer", None)
        is_choice = not isinstance(entry, dict) or name in choices(group)  # A file may define a method of its own.
        if is_choice and group == "method" and isinstance(entry, dict):
            trainer = from_file.get("trainer")
            is_choice = not defines_own_method(entry, trainer.get("_target_") if isinstance(trainer, dict) else None)
        if name is not None and group not in chosen and is_choice:
            chosen[group] = name
            overrides.insert(0, f"{group}={name}")
        elif name is not None and group == "method" and group not in chosen:
            from_file[group].setdefault("columns", None)  # Or it would get those of the default method.
    for group, names in chosen.items():
        for name in str(names).split(","):
            if name not in choices(group) and name != "null":
                hint = did_you_mean(name, choices(group), f"{group}=")
                raise UserError(f"Unknown {group} '{name}'.{hint} Choose from: {', '.join(choices(group))}.")
    store = ConfigStore.instance()
    store.store("hftrain_defaults", Config().to_dict())
    store.store("hftrain_user_file", from_file)
    SourcesRegistry.instance().register(TextKeepingSource)
    own = quote(f"{TextKeepingSource.scheme()}://{Path('cfgs').absolute()}")
    return [*overrides, f"hydra.searchpath=[{own}]"] if Path("cfgs").is_dir() else overrides


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    return {word.lstrip("+").partition("=")[0] for word in overrides}


def _is_file(word: str) -> bool:
    """Whether the first argument is a config file. A run's folder may have a `=` in its name, as in runs/lr=3."""
    key, equals, _ = word.partition("=")
    if not equals or not word.endswith((".yaml", ".yml")):
        return not equals and word[:1] != "~" and not is_url(word)
    return os.path.isfile(word) or ("/" in key and not key.lstrip("+~").startswith("hydra/"))


def _own_file(path: Path) -> dict[str, Any]:
    if path.suffix not in (".yaml", ".yml"):
        raise UserError(f"'{path}' is not a command, a .yaml file or a key=value override. See hftrain --help.")
    if tool := tool_of(values := read_config_file(path)):
        command = shlex.join(["hftrain", "import", str(path)])
        raise UserError(f"{path} is a config for {TOOLS[tool]}. Convert it with: {command} > hftrain.yaml")
    return values


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        values = read_yaml(path)
        values = OmegaConf.to_container(OmegaConf.create(values)) if isinstance(values, dict) else None
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the config file {path}: {redact_urls(str(error))}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold keys and values, such as 'train_batch_size: 16'.")
    return values


def _rewrite(word: str, sweep: bool) -> str:
    if word.startswith("~"):
        return word
    key, equals, value = word.partition("=")
    if not equals or is_url(word):
        raise UserError(
            f"'{redact_urls(word)}' is not a key=value override. Only the first argument may be a .yaml file."
        )
    if key.startswith(("hydra.", "hydra/", "+hydra", "++hydra")):
        return word
    key = key.lstrip("+")
    if key in GROUPS:
        return f"{key}={value}"
    return f"++{key}={hydra_value(key_of(key) or (key,), value, sweep)}"
