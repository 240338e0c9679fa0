"""A model that a command is given: its weights, the config that goes with them, and the model that it started from.

Finding one imports no torch, so that a wrong name fails at once.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import ValidationError

from hftrain.adapting import fit_to_model
from hftrain.config.compose import compose_config, overridden_keys
from hftrain.config.credentials import refuse_removed_secrets
from hftrain.config.data import Columns, DataConfig
from hftrain.config.groups import choices, method_file
from hftrain.config.schema import Config, ModelConfig
from hftrain.config.yaml_text import with_losses_marked
from hftrain.console import log
from hftrain.data.sources import find_sources
from hftrain.errors import UserError
from hftrain.models.kinds import ModelKind, kind_of
from hftrain.models.source import ADAPTER_CONFIG, adapter_config, model_file, model_json, resolve_model, settings_folder
from hftrain.models.text_settings import saved_by
from hftrain.records import Record
from hftrain.rows.purpose import purpose_of
from hftrain.runs.checkpoints import has_weights
from hftrain.runs.exported import check_weights
from hftrain.runs.folder import CONFIG, read_state
from hftrain.runs.weights import find_weights, result_of

if TYPE_CHECKING:
    from hftrain.data.encoder import Encoder

_OTHER_THAN_CAUSAL = re.compile(
    r"Classification$|For(QuestionAnswering|MultipleChoice|PreTraining|CTC)$|[Bb]ert\w*Model$"
)


@dataclass
class SavedModel:
    name: str
    """The folder or Hub id of the weights."""
    config: Config
    overridden: set[str] = field(default_factory=set)
    """The keys that the command changed."""
    base: ModelConfig | None = None
    """The model that it was trained from, if that is known."""
    base_weights: str | None = None
    """Weights that replaced the base model's at the start of the run."""
    named_columns: Columns = field(default_factory=Columns)
    """What `data.columns` was in training."""
    run: Path | None = None
    is_result: bool = False
    """These are the weights that the run ended with."""

    @classmethod
    def find(cls, name: str, overrides: Sequence[str] = ()) -> "SavedModel":
        """`name` is a run, a checkpoint, a model folder or a Hub id."""
        for word in overrides:
            if "=" not in word:
                raise UserError(f"'{word}' is not a key=value override. Name one run or model, then the overrides.")
        if "model.name" in overridden_keys(overrides):
            raise UserError(f"model.name cannot be overridden here: the model is {name}.")
        path = Path(name).expanduser()
        if not path.is_dir():
            return _without_run(resolve_model(name), overrides)
        weights, run = find_weights(path)
        return _in_run(weights, run, overrides) if run else _without_run(str(weights), overrides)

    @property
    def kind(self) -> ModelKind:
        return kind_of(self.config.method.model)

    @property
    def base_name(self) -> str | None:
        return (self.base_weights or self.base.name or self.base.target) if self.base else None

    def check_base(self) -> None:
        if self.base_name:
            check_weights(self.base_name)

    def data_summary(self) -> dict[str, Any]:
        """What run.json says of the training data; nothing without a run."""
        return read_state(self.run).get("data") or {} if self.run else {}

    def model_config(self) -> dict[str, Any]:
        """The config.json that was saved with the weights, which has a classifier's labels."""
        return self.kind.saved_settings(settings_folder(self.name), None if self.run else self.config.model.revision)

    def load_encoder(self, plain: bool = False) -> "Encoder":
        """The method's encoder, or a `plain` one, with the tokenizer and the template of the saved weights."""
        from hftrain.data.encoder import Encoder
        from hftrain.data.prepare import make_encoder
        from hftrain.data.tokenizer import load_for_kind
        from hftrain.models.load import check_model_fits, context_length

        settings, own_tokenizer = self.config.model, self.config.tokenizer
        if self.run:
            template = settings.chat_template if "model.chat_template" in self.overridden else None
            changes = {"name": settings_folder(self.name), "revision": None, "chat_template": template}
            settings, own_tokenizer = settings.model_copy(update=changes), None
        context = context_length(check_model_fits(self.config.method, settings))
        loaded = load_for_kind(self.kind, settings, own_tokenizer, to_train=False)
        if plain:
            return Encoder(self.config, loaded.tokenizer, 0)
        encoder = make_encoder(self.config, loaded, context)
        encoder.restore(self.model_config(), self._training_records())
        return encoder

    def _training_records(self) -> Iterator[Record]:
        """Read only by an encoder that cannot restore itself from the model's config."""
        if not self.config.data.train:
            raise UserError(
                f"{self.config.method.encoder} learns from the training rows. Name them with data.train=, or give it "
                "a `restore`: see docs/architecture.md."
            )
        for source in find_sources(self.config.data, purpose=purpose_of(self.config.method)):
            yield from source.records()

    def load(self, tokenizer: Any, device: Any = None, base: bool = False) -> Any:
        """The model, or its base, ready to be given what `tokenizer` makes."""
        from hftrain.models.load import grow_embeddings, load_for_inference, use_padding_token

        name, settings = (self.base_name, self.base) if base else (self.name, self.config.model)
        assert name and settings
        model = load_for_inference(name, self.kind, settings, device, qlora=self.config.peft.name == "qlora")
        if not settings.target:  # A base model may lack tokens that the trained one was given.
            grow_embeddings(model, len(tokenizer or ()))
            use_padding_token(model, tokenizer)
        return model


def _in_run(weights: Path, run: Path, overrides: Sequence[str]) -> SavedModel:
    config = compose_config([str(run / CONFIG), *overrides], lambda *_: str(run))  # The run may have moved.
    result = result_of(run)
    return SavedModel(
        name=str(weights / "ema" if has_weights(weights / "ema") else weights),  # The average is what is exported.
        config=config,
        overridden=overridden_keys(overrides),
        base=config.model,
        base_weights=(read_state(run).get("trained") or {}).get("base_weights"),
        named_columns=_named_columns(config.data),
        run=run,
        is_result=result is not None and weights.resolve() == result.resolve(),
    )


def _without_run(name: str, overrides: Sequence[str]) -> SavedModel:
    config = config_without_run(name, overrides)
    saved = SavedModel(name, config, overridden_keys(overrides))
    adapter, exported = adapter_config(name, config.model.revision), _exported_config(name, config.model.revision)
    was_qlora = isinstance(trained := exported.get("peft"), dict) and trained.get("name") == "qlora"
    if adapter and was_qlora and "peft" not in saved.overridden:
        saved.config = config = config_without_run(name, ["peft=qlora", *overrides])
    if "data.system" not in saved.overridden:
        config.data.system = exported.get("data", {}).get("system")
        refuse_removed_secrets({"data": {"system": config.data.system}})
    with contextlib.suppress(ValidationError):
        saved.named_columns = _named_columns(DataConfig.model_validate(exported.get("data", {})))
    base = {key: exported.get("model", {}).get(key) for key in ("name", "revision")}
    if adapter:
        base = {"name": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
    if adapter or "/" in (base["name"] or ""):  # Of a local folder, an export keeps only the last part.
        saved.base = config.model.model_copy(update=base)
    return saved


def _named_columns(data: DataConfig) -> Columns:
    return data.sources("train")[0].columns if data.train else data.columns


def config_without_run(name: str, overrides: Sequence[str]) -> Config:
    """For a Hub model or a lone folder: the defaults of the method that suits it, unless `overrides` choose one."""
    fit_to_model(config := _with_suitable_method(name, overrides))
    return config


def _with_suitable_method(name: str, overrides: Sequence[str]) -> Config:
    from hftrain.models.load import loading

    def composed(*words: str) -> Config:
        return compose_config([f"model.name={name}", *words], lambda *_: "")

    is_chosen = "method" in overridden_keys(overrides)
    # Which columns and options there are depends on the method, so until that is known they are left out.
    early = [word for word in overrides if is_chosen or not re.match(r"[+~]*(data|trainer)[.=]", word)]
    config = composed(*early)
    with loading(name):
        if not any(model_file(name, file, config.model.revision) for file in ("config.json", ADAPTER_CONFIG)):
            raise UserError(
                f"{name} has no config.json and belongs to no run, so its kind of model is unknown."
                if Path(name).is_dir()
                else f"There is no folder {name}, and no such model was found on the Hub. Check the name; a private "
                "or gated model needs 'hf auth login'."
            )
        classes = _classes(name, config.model.revision)
        if is_chosen:
            architectures = [each.partition("/")[0] for each in config.method.architectures]
            if classes and architectures and not _fits(classes, architectures):
                log.warning(
                    "%s is a %s, not a model of method=%s, so its results may mean nothing.",
                    name,
                    classes[0],
                    config.method.name,
                )
            return config
        method = _suitable_method(name, config.model.revision, classes)
    return composed(*([f"method={method}"] if method else []), *overrides)


def _suitable_method(name: str, revision: str | None, classes: list[str]) -> str | None:
    """Only the YAML files of hftrain and of the user count: a dotted path in a stranger's model is never imported."""
    methods = {choice: method_file(choice).get("method") or {} for choice in choices("method")}
    trained = _exported_config(name, revision).get("method", {})
    # Without its run, a language model that has read the usual rows is scored and prompted as the default method's.
    is_plain = trained.get("model") in ("causal_lm", "vision_language") and not isinstance(trained.get("columns"), dict)
    if str(trained.get("name")) in methods and not is_plain:
        return trained["name"]
    if "." in str(trained.get("model")) or isinstance(trained.get("columns"), dict):
        raise UserError(
            f"{name} was trained with method={trained.get('name')}, which is not here. Run this command in the folder "
            "that has its cfgs/method/, or choose another with method=."
        )
    problem = model_json(name, "config.json", revision).get("problem_type")
    for called in ([f"{each}/{problem}" for each in classes], classes):
        for choice, method in methods.items():
            if _fits(called, method.get("architectures", [])):
                return choice
    if classes and _OTHER_THAN_CAUSAL.search(classes[0]):
        raise UserError(
            f"{name} is a {classes[0]}, and no method is made for such a model. Name one that suits it with method=, "
            "or add your own: see docs/architecture.md."
        )
    return None


def _classes(name: str, revision: str | None) -> list[str]:
    """What the model's files call it: its class, its adapter's task, or its class in sentence-transformers."""
    adapter = adapter_config(name, revision)
    of_adapter = [(adapter.get("auto_mapping") or {}).get("base_model_class"), adapter.get("task_type")]
    architectures = model_json(name, "config.json", revision).get("architectures") or []
    return [str(each) for each in (*of_adapter, *architectures, saved_by(name, revision)) if each]


def _fits(classes: list[str], architectures: list[str]) -> bool:
    return any(each.endswith(tuple(architectures)) for each in classes)


def _exported_config(name: str, revision: str | None) -> dict[str, Any]:
    """The config.yaml that hftrain puts in an export. It may be a stranger's, so it is only read, never composed."""
    text = model_file(name, CONFIG, revision)
    try:
        saved = with_losses_marked(yaml.safe_load(text), text.decode(errors="replace"))
    except yaml.YAMLError:
        return {}
    ours = isinstance(saved, dict) and all(isinstance(saved.get(key), dict) for key in ("method", "model", "data"))
    return saved if ours else {}
