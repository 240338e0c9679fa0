"""What the methods that run on TRL's trainers share: the defaults, the data as it is, and the reference model."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import peft
import torch
from transformers import TrainerCallback

from hftrain.config.schema import Config, ModelConfig
from hftrain.console import is_main_process, log
from hftrain.devices.engine import engine_name, own_part, world_size
from hftrain.devices.patches import fit_to_trl_head, keep_head_gathered
from hftrain.devices.shards import drop_gathered, load_parts, save_parts
from hftrain.errors import UserError, missing_extra
from hftrain.models.load import weights_source
from hftrain.runs import checksums
from hftrain.runs.folder import write_text
from hftrain.traits import KeepsRunningSums, MemoryUse, StartingPoint, Traits

try:
    import trl as trl
except ImportError as error:
    raise missing_extra("This method", "trl") from error

# TRL's ways to load a model and to tokenize, which would be ignored or would undo what `inspect` shows.
_REPLACED_ARGS = {
    "model_init_kwargs": "the keys under model",
    "trust_remote_code": "model.trust_remote_code",
    "chat_template_path": "model.chat_template",
    "chat_template_kwargs": "model.chat_template",
    "eos_token": "model.chat_template",
    "pad_token": "tokenizer._target_",
    "truncation_mode": "data.overflow",
    "shuffle_dataset": "data.shuffle",
    "reward_weights": "trainer.rewards.NAME.weight",
}


@dataclass
class TrlDefaults:
    """Comes before a TRL config in the bases, so that a method does not change what else a run does."""

    activation_checkpointing: bool = False


class TrlMethod(Traits, KeepsRunningSums):
    """Comes before a TRL trainer in the bases."""

    starting_point = StartingPoint()
    has_reference: ClassVar[bool] = True
    """Its loss compares the model with the one that the run started from."""
    args: Any
    model: Any
    ref_model: Any
    _metrics: dict[str, Any]
    _total_train_tokens: int
    add_callback: Callable[[TrainerCallback], None]

    @classmethod
    def check_config(cls, config: Config) -> None:
        for name in sorted(config.args.keys() & _REPLACED_ARGS.keys()):
            raise UserError(f"args.{name} is not supported; use {_REPLACED_ARGS[name]}.")
        if cls.has_reference and config.peft.options.get("init_lora_weights", True) not in (True, "gaussian"):
            raise UserError("peft.init_lora_weights would make the start differ from the reference model. Remove it.")
        # TRL names its cache after weights that ZeRO-3 has emptied, and has one rank write those of whole batches.
        engine = engine_name(config.args)
        unsafe = engine == "deepspeed" or (cls.loss_depends_on_batch and world_size() > 1)
        if config.args.get("precompute_ref_log_probs") and unsafe:
            raise UserError(f"args.precompute_ref_log_probs is not safe for this method under {engine}. Remove it.")

    @classmethod
    def memory_use(cls, config: Config, args: Any) -> MemoryUse:
        keeps_reference = cls.has_reference and args.beta and not getattr(args, "precompute_ref_log_probs", False)
        use = MemoryUse(head="trl", reference=bool(keeps_reference))
        if not hasattr(args, "num_generations"):  # It samples nothing.
            return use
        at_once = 0 if args.use_vllm else args.generation_batch_size // args.world_size
        return replace(use, sampled_tokens=args.max_completion_length or 0, sampled_at_once=at_once)

    def __init__(self, *, run_config: Config, model: Any, **kwargs: Any) -> None:
        self.run_config = run_config
        keep_head_gathered(model)
        for each in filter(None, (model, kwargs.get("ref_model"))):
            fit_to_trl_head(each)
        trained = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
        try:
            super().__init__(model=model, **kwargs)  # type: ignore[call-arg]
        except (ValueError, NotImplementedError, ImportError) as error:  # How TRL refuses a mix of settings.
            raise UserError(f"method={run_config.method.name}: {error}") from error
        for parameter, data in trained:  # TRL casts a QLoRA adapter to bfloat16, in which small updates vanish.
            if parameter.dtype != data.dtype:
                parameter.data = data.to(parameter.device)

    @property
    def unlogged(self) -> dict[str, Any]:
        """What the next log line needs from the steps so far. Each checkpoint keeps it."""
        return {"metrics": dict(self._metrics["train"]), "tokens": self._total_train_tokens}

    @unlogged.setter
    def unlogged(self, saved: dict[str, Any]) -> None:
        self._metrics["train"], self._total_train_tokens = defaultdict(list, saved["metrics"]), saved["tokens"]

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """The examples are already tokenized and cut to length."""
        return dataset

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """The card is written with the export."""

    def _send_telemetry(self) -> None:
        """A run reports to nobody but its user."""


class WithReference(TrlMethod):
    """For TRL's trainers that take `ref_model`. The reference is `model.name`, whatever weights the policy has."""

    def __init__(self, *, run_config: Config, load_initial: Callable[[], Any], model: Any, **kwargs: Any) -> None:
        reference = None if isinstance(model, peft.PeftModel) else load_initial().requires_grad_(False)
        super().__init__(run_config=run_config, model=model, ref_model=reference, **kwargs)
        set_reference_adapter(self.model, run_config.model)
        if self.args.sync_ref_model:
            self.add_callback(KeepReference(self.ref_model))
        if self.args.precompute_ref_log_probs and reference is not None and reference is self.ref_model:
            self.ref_model = None
            reference.to("meta")  # Accelerate still refers to it.

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        """TRL keeps these in a cache file, which it would trust unread."""
        set_reference_adapter(self.model, self.run_config.model)  # TRL gets here before its constructor returns.
        name_cache, named = dataset._get_cache_file_path, []

        def without_damage(fingerprint: str) -> str:
            path = Path(name_cache(fingerprint))
            if is_main_process() and path.exists() and not _matches_checksum(path):
                log.warning("The cached reference scores in %s are damaged or unchecked, so they are redone.", path)
                path.unlink()
            self.accelerator.wait_for_everyone()  # type: ignore[attr-defined]
            named.append(path)
            return str(path)

        dataset._get_cache_file_path = without_damage
        with torch.random.fork_rng(devices=[]):  # A cache hit draws no random numbers, so neither may a miss.
            scored = super()._precompute_ref_logps(dataset, *args)  # type: ignore[misc]
        del dataset._get_cache_file_path
        if is_main_process():
            write_text(named[0].with_suffix(".checksum"), checksums.of_file(named[0]))
        return scored


def _matches_checksum(path: Path) -> bool:
    try:
        return path.with_suffix(".checksum").read_bytes() == checksums.of_file(path).encode()
    except OSError:
        return False


def set_reference_adapter(model: Any, start: ModelConfig) -> None:
    """TRL's reference is the adapter named "ref" or, without one, the base model."""
    if not isinstance(model, peft.PeftModel):
        return
    if "ref" in model.peft_config:
        model.delete_adapter("ref")
    if adapter := start.name and weights_source(start.name, start.revision)[2]:
        model.load_adapter(adapter, "ref", revision=start.revision)
        for name, module in model.named_modules():  # TRL runs its reference in training mode.
            if name.endswith("lora_dropout.ref"):
                module.p = 0.0
    model.set_adapter("default")


def prepare_frozen(model: Any, trainer: Any) -> Any:
    """Put a model that is only read on the trainer's devices, with TRL's head for log-probabilities."""
    from trl.models import prepare_deepspeed, prepare_fsdp
    from trl.trainer.utils import add_fused_lm_head

    fit_to_trl_head(model)
    add_fused_lm_head(model.requires_grad_(False).eval(), temperature=trainer.args.temperature)
    if trainer.is_deepspeed_enabled:
        return prepare_deepspeed(model, trainer.accelerator)
    if trainer.is_fsdp_enabled:
        return prepare_fsdp(model, trainer.accelerator)
    return trainer.accelerator.prepare_model(model, evaluation_mode=True)


class KeepReference(TrainerCallback):
    """`args.sync_ref_model` moves the reference, and TRL would resume with the first one."""

    def __init__(self, reference: Any) -> None:
        self.reference = reference

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.resume_from_checkpoint:
            load_parts(self._parts(), "reference", self.reference, args)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= args.ref_model_sync_steps:
            save_parts(self._parts(), "reference", self.reference, args, state.global_step)

    def _parts(self) -> list[Any]:
        drop_gathered(self.reference)
        return [own_part(parameter) for parameter in self.reference.parameters()]
