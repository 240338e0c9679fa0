"""Every config key, with its type and default."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from hftrain.config.checkpointing import CheckpointsConfig, Duration, TrackingConfig
from hftrain.config.cluster import SlurmConfig
from hftrain.config.data import DataConfig
from hftrain.config.evaluation import EvaluationConfig
from hftrain.config.hub import HubConfig
from hftrain.config.section import OpenSection, Section, Target

Layout = Literal["chats", "answers", "targets", "prompts", "preferences", "verdicts", "texts", "labelled_texts"]


class Column(Section):
    """One of a method's own columns."""

    names: list[str] = []
    """Other names that the column goes by."""
    type: Literal["text", "number", "list", "set", "chat", "labels", "image", "audio", "any"] = "text"
    optional: bool = False
    several: bool = False
    """`data.columns` may give a list such as `[a,b]`. The value is then a dict, with an entry for each."""
    answer: bool = False
    """It is what the model learns to give, so `predict` does without it."""


class MethodConfig(Section):
    name: str = "sft"
    """The objective. Choose it with `method=NAME`, which also sets the keys below and `trainer`."""
    model: str = "causal_lm"
    """The kind of model: a short name such as `causal_lm` or `masked_lm`, or the dotted path of a `ModelKind`."""
    columns: Layout | dict[str, Column] | None = None
    """What a row holds: one of hftrain's layouts, or the method's own columns by name."""
    architectures: list[str] = []
    """A saved model that has no run gets this method if its class, or its adapter's task, ends in one of these.
    An entry such as `SEQ_CLS/regression` also asks for that `problem_type`, and wins over one that does not."""
    encoder: str = "hftrain.data.sft.SftEncoder"
    """The class that turns records into the method's examples."""
    arguments: str = "transformers.TrainingArguments"
    """The class that `args` fills."""
    full_learning_rate: PositiveFloat = 2e-5
    """`args.learning_rate` with `peft=none`, when that is neither given nor [chosen](defaults.md)."""
    adapter_learning_rate: PositiveFloat | None = None
    """The same for an adapter. By default 2e-4 at a hidden size of 4,096 or more, rising to 1e-3 for narrow models."""

    @property
    def takes_media(self) -> bool:
        types = [column.type for column in self.columns.values()] if isinstance(self.columns, dict) else []
        return self.model == "vision_language" or "image" in types or "audio" in types


class ModelConfig(OpenSection):
    name: str | None = None
    """A Hub id, a model or adapter folder, or a finished run. Required unless `model._target_` is set."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of the weights. `auto` is float32, except for the frozen weights under an adapter on a GPU."""
    attn_implementation: str | None = None
    """As in `from_pretrained`."""
    chat_template: str | None = None
    """A Jinja file, Jinja text, or a model whose template to use in place of the tokenizer's own."""
    template_tokens: Literal["all", "chat"] = "all"
    """Which of that template's tokens to add to the vocabulary. `chat` leaves out those for tools and reasoning."""
    new_tokens: list[str] = []
    """Special tokens to add. Their embeddings are trained and saved, also under LoRA."""
    trust_remote_code: bool = False
    """Run the code in the model's repository."""
    config: dict[str, Any] = {}
    """Changes to the model's own config, such as `model.config.attention_dropout=0.1`."""
    new_head: Literal["class_means", "random"] = "class_means"
    """What a new head of `classify` or `classify_image` [starts from](defaults.md#a-new-head)."""
    vision_tuning: Literal["frozen", "trained", "text_only"] = "frozen"
    """Whether `sft` trains a vision-language model's tower. `text_only` takes it for a causal model."""
    processor_config: dict[str, Any] = {}
    """Changes to that model's image processor, such as `model.processor_config.do_image_splitting=false`."""
    target: str | None = Field(default=None, alias="_target_")
    """A function or class that returns the `nn.Module` to train. Other keys of `model` are its arguments."""


class PeftConfig(OpenSection):
    name: Literal["none", "lora", "qlora"] = "none"
    """Choose it with `peft=NAME`. Other keys of `peft` are fields of PEFT's `LoraConfig`."""


class PackingConfig(Section):
    enabled: bool = True
    """Pack examples, share prefixes and use faster layers. `false` does none of it, and gives the same loss."""
    token_budget: PositiveInt | None = None
    """Tokens in one forward pass. By default it follows from the device and its free memory."""


class Config(Section):
    method: MethodConfig = MethodConfig()
    model: ModelConfig = ModelConfig()
    peft: PeftConfig = PeftConfig()
    data: DataConfig = DataConfig()
    train_batch_size: PositiveInt = 16
    """Examples per optimizer step, over all devices."""
    packing: PackingConfig = PackingConfig()
    args: dict[str, Any] = {}
    """Any field of the method's `TrainingArguments` class."""
    auto_settings: bool = True
    """[Choose](defaults.md) the rate, epochs, warm-up and final checkpoint from the model and the data."""
    output_dir: str = ""
    """The run folder. The default is under `runs/`, and is the same each time for one config."""
    seed: int = Field(default=42, ge=0, lt=2**32)
    """Seeds the data order, the held-out split, new weights and dropout."""
    resume: Literal["auto", "never"] = "auto"
    """`auto` continues the run in `output_dir`; `never` refuses a folder that holds one."""
    resume_from: str | None = None
    """A run or checkpoint to continue when `output_dir` has none."""
    resume_mode: Literal["continue", "fork", "weights"] = "continue"
    """What `resume_from` gives: the run itself, its state under a new run id, or only its weights."""
    accept_changes: bool = False
    """Resume although settings that define the run have changed, and apply the new ones."""
    time_limit: Duration | None = None
    """Save and exit 75 after this long, such as `90m`, `12h` or a number of seconds."""
    checkpoints: CheckpointsConfig = CheckpointsConfig()
    tracking: TrackingConfig = TrackingConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    save_final_model: bool = True
    """Write `final/`."""
    hub: HubConfig = HubConfig()
    hooks: dict[str, Target] = {}
    """`hooks.NAME._target_`: functions to call after export and push, in order."""
    callbacks: dict[str, Target] = {}
    """`callbacks.NAME._target_`: `TrainerCallback`s to add."""
    trainer: Target = Target(_target_="hftrain.methods.sft.SftTrainer")
    tokenizer: Target | None = None
    """`tokenizer._target_`: a function or class that returns the tokenizer, in place of the model's own."""
    dataset: Target | None = None
    """`dataset._target_`: returns ready examples in place of `data`: a dataset, or `{"train": ..., "eval": ...}`."""
    slurm: SlurmConfig = SlurmConfig()
    optimized_metrics: str | list[str] | None = None
    """The metrics that each trial of `--multirun` returns to the sweeper."""
    memory_check: Literal["refuse", "warn"] = "refuse"
    """What becomes of a new run that, by the estimate, does not fit in memory."""
    dry_run: bool = False
    """Build everything and report the size of the job, without training or writing to `output_dir`."""
    debug: bool = False
    """Train a few steps with anomaly detection and a profile, in `output_dir/debug`."""

    @property
    def rate_key(self) -> str:
        """Which of the method's two rates applies to this run."""
        return "full_learning_rate" if self.peft.name == "none" else "adapter_learning_rate"

    def to_dict(self) -> dict[str, Any]:
        """The config as plain data, with the keys that users type."""
        return self.model_dump(mode="json", by_alias=True)
