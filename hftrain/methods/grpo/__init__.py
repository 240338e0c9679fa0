"""GRPO: sample a group of completions for each prompt, and move towards the better ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import peft

from hftrain.chat.tokens import decode
from hftrain.config.schema import Config
from hftrain.devices.engine import world_size
from hftrain.errors import UserError
from hftrain.methods.grpo.completions import KeepCompletions
from hftrain.methods.grpo.fast_path import FastGrpo
from hftrain.methods.grpo.prompt_encoder import PromptEncoder as PromptEncoder  # Configs name it by this path.
from hftrain.methods.grpo.reward_calls import Reward
from hftrain.methods.grpo.reward_model import find_reward_model
from hftrain.methods.grpo.watching import CompletionWatch
from hftrain.models.load import check_model_fits, context_length
from hftrain.records import Example
from hftrain.with_trl import KeepReference, TrlDefaults, prepare_frozen, set_reference_adapter, trl


@dataclass
class GrpoArguments(TrlDefaults, trl.GRPOConfig):
    def __post_init__(self) -> None:
        group = self.num_generations_eval or self.num_generations
        while self.per_device_eval_batch_size * world_size() % max(group, 1):
            self.per_device_eval_batch_size += 1
        super().__post_init__()


class _Prompt(str):
    """A prompt's text for the rewards and the logs, with the tokens that `inspect` showed."""

    ids: list[int]


class GrpoTrainer(FastGrpo):
    @classmethod
    def check_config(cls, config: Config) -> None:
        super().check_config(config)
        rewards = config.trainer.options.get("rewards") or {}
        if not isinstance(rewards, dict) or not (rewards or cls.own_reward):
            raise UserError(
                f"method={config.method.name} needs a reward, such as "
                "trainer.rewards.answer._target_=hftrain.methods.rewards.final_number. See docs/methods.md."
            )
        for name, entry in rewards.items():
            reward = Reward(name, entry)
            if reward.model:
                find_reward_model(reward.model, reward.key)
            elif entry["_target_"].startswith("hftrain."):  # These are safe to try, which checks their arguments.
                reward([], completions=[])
        if config.args.get("temperature") == 0:
            raise UserError("args.temperature=0 would make a prompt's completions all alike. Set it above 0.")
        if config.args.get("sync_ref_model") and config.peft.name != "none":
            raise UserError("args.sync_ref_model needs peft=none: an adapter has no reference weights to move.")

    own_reward: Callable[..., list[float]] | None = None
    """A method of a subclass, which is used beside `trainer.rewards`."""

    def __init__(
        self,
        *,
        run_config: Config,
        load_initial: Callable[[], Any],
        data: Any,
        args: Any,
        rewards: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _check_sizes(context_length(check_model_fits(run_config.method, run_config.model)), data, args)
        functions: list[Any] = [Reward(name, entry, data.tokenizer) for name, entry in (rewards or {}).items()]
        functions += [self.own_reward] if self.own_reward else []
        args.reward_weights = [getattr(function, "weight", 1.0) for function in functions]
        args.shuffle_dataset, args.remove_unused_columns = run_config.data.shuffle, False
        # Given a beta, TRL loads its reference by the policy's name, which for a merged adapter is the base model's.
        beta, sync = args.beta, args.sync_ref_model
        args.beta, args.sync_ref_model = 0.0, False
        super().__init__(run_config=run_config, args=args, reward_funcs=functions, **kwargs)
        self.beta, args.beta, args.sync_ref_model = beta, beta, sync
        self.add_callback(KeepCompletions(self))
        self._watch = CompletionWatch(args)
        if beta and isinstance(self.model, peft.PeftModel):
            set_reference_adapter(self.model, run_config.model)
        elif beta:
            self.ref_model = prepare_frozen(load_initial(), self)
            if sync:
                self.add_callback(trl.SyncRefModelCallback(self.ref_model, self.accelerator))
                self.add_callback(KeepReference(self.ref_model))
        elif sync:
            raise UserError("args.sync_ref_model needs an args.beta above 0.")

    def _generate_and_score_completions(self, inputs: list[Example]) -> Any:
        rows = []
        for example in inputs:
            prompt = _Prompt(decode(self.processing_class, example["input_ids"]))
            prompt.ids = example["input_ids"]
            rows.append({"prompt": prompt, "example": example})
        scored = super()._generate_and_score_completions(rows)
        if self.model.training:
            share_cut = self._metrics["train"]["completions/clipped_ratio"][-1]
            self._watch.see(self.state.global_step + 1, self._logs, self.args.reward_weights, share_cut)
        return scored

    def _tokenize_prompts(self, prompts: list[_Prompt]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [prompt.ids for prompt in prompts], None, {}

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        return _ByEpoch(super()._get_train_sampler(dataset), self)


class _ByEpoch:
    """TRL's sampler starts from its seed in each process, so a resumed run would repeat the first epoch's order."""

    def __init__(self, sampler: Any, trainer: Any) -> None:
        self.sampler, self.trainer = sampler, trainer

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        if self.sampler.shuffle:
            self.sampler.generator.manual_seed(self.trainer.args.seed + int(self.trainer.state.epoch or 0))
        return iter(self.sampler)


def _check_sizes(context: int | None, data: Any, args: Any) -> None:
    if len(data.train) < (prompts := args.generation_batch_size // args.num_generations):
        raise UserError(f"A step takes {prompts} prompts, but the data has {len(data.train)}. Lower train_batch_size.")
    longest = data.summary.get("longest", 0)
    if context and longest + (args.max_completion_length or 0) > context:
        raise UserError(
            f"The longest prompt has {longest} tokens and args.max_completion_length is {args.max_completion_length}, "
            f"but the model's context is {context}. Lower that, or leave out long prompts with data.max_length."
        )
