"""Before the weights load: make the job fit the device's memory, or refuse it and name the settings that would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer_utils import has_length

from hftrain.batching.footprint import Sharding
from hftrain.batching.memory import free_memory, swap_space
from hftrain.build import Job
from hftrain.config.schema import Config, PeftConfig
from hftrain.console import log
from hftrain.errors import UserError
from hftrain.sizing import SizedJob
from hftrain.summary import as_size
from hftrain.trainers import is_step_trainer
from hftrain.traits import trainer_class, traits_of

_USABLE = 0.9  # The rest is for the estimate's error, and for the allocator's gaps and the kernels' workspaces.
_LIBRARIES = 10**9  # What Python and its libraries take of a CPU's memory.
_PLENTY = 0.5  # A crude bound below this share of the memory spares the careful estimate.
_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Room:
    """The memory of one process, on the rank that has least."""

    free: int
    swap: int
    reserved: int

    @classmethod
    def of(cls, args: Any) -> "Room":
        free, swap = min(gather_object([(free_memory(args.device), swap_space(args.device))]))
        return cls(free, swap, _LIBRARIES if args.device.type == "cpu" else 0)

    def need(self, sized: SizedJob) -> int:
        return sized.least().total + self.reserved

    def fits(self, sized: SizedJob, share: float = _USABLE) -> bool:
        return self.need(sized) <= share * self.free

    def may_fit(self, sized: SizedJob) -> bool:
        return sized.least().tensors <= self.free + self.swap


def fit_or_refuse(job: Job, resumes: bool = False) -> None:
    """A run that `resumes` has fitted before, so it is never refused."""
    if job.config.model.target:  # Only building it would tell its size.
        return
    if problem := make_fit(job):
        if job.config.memory_check == "refuse" and not resumes:
            raise UserError(f"{problem}\nThis is an estimate. To try all the same, add memory_check=warn.")
        log.warning("%s", problem)


def make_fit(job: Job, model: Any = None) -> str | None:
    """Turn on activation checkpointing in `job.args` if the job needs it. If it cannot fit, say why and what would.

    The config stays as it is, so the run's name and identity do too. Each start decides anew.
    """
    room = Room.of(job.args)
    if model is None and (bound := SizedJob.at_most(job)) and room.fits(bound, _PLENTY):
        return None
    try:
        as_given = sized = SizedJob.of(job, model=model)
    except Exception as error:  # A model's own code may need real weights. If the job is at fault, loading will say so.
        log.warning("The memory is not checked, since the model cannot be built without weights: %s", error)
        return None
    _warn_of_unquantised_experts(job, sized)
    if room.fits(sized):
        return None
    # Checkpointing costs a third more time, so it must save something that counts.
    leaner = _checkpointed(job.config, sized)
    if room.need(leaner) < room.need(sized) - 0.01 * room.free:
        sized = leaner
        job.args.activation_checkpointing = job.args.gradient_checkpointing = True  # TRL reads the older name.
        if job.args.ddp_find_unused_parameters is None:  # Trainer would turn it off with checkpointing.
            job.args.ddp_find_unused_parameters = _finds_unused_parameters(job)
    if not room.may_fit(sized):
        return _refusal(job, sized, room)
    if sized is not as_given:
        log.info(
            "Memory     activation checkpointing is on: the job needs about %s with it and %s without, of %s",
            *map(as_size, (room.need(sized), room.need(as_given), room.free)),
        )
    if not room.fits(sized):
        log.warning("Memory is tight: the job needs about %s, of %s.", as_size(room.need(sized)), as_size(room.free))
    return None


def remedy_for_training(job: Job) -> str:
    """What to tell someone whose run ran out of memory although the estimate let it start."""
    config, by_budget = job.config, is_step_trainer(job.config.trainer)
    settings = [
        *([] if job.args.activation_checkpointing else ["args.activation_checkpointing=true"]),
        *(["a lower packing.token_budget"] if by_budget else []),
        *([] if by_budget else ["a lower args.per_device_train_batch_size or args.per_device_eval_batch_size"]),
    ]
    adapter = {"none": "peft=lora, ", "lora": "peft=qlora, "}.get(config.peft.name, "")
    return (
        f"No checkpoint is lost: the run continues with {', or '.join(settings)}, or once other programs have left "
        f"the device. A new run may also use {adapter}a lower data.max_length, or ZeRO-3 on more devices."
    )


def _finds_unused_parameters(job: Job) -> bool | None:
    """DDP cannot do that under reentrant checkpointing."""
    return None if (job.args.activation_checkpointing_kwargs or {}).get("use_reentrant") else True


def _checkpointed(config: Config, sized: SizedJob) -> SizedJob:
    """As it would be if hftrain turned checkpointing on, which it does only where the user has not chosen."""
    is_free = sized.can_checkpoint and "activation_checkpointing" not in config.args
    return sized.with_footprint(checkpointing=True) if is_free else sized


def _refusal(job: Job, sized: SizedJob, room: Room) -> str:
    need, work, device = sized.least(), sized.work, job.args.device.type
    parts = ", ".join(f"{name} {as_size(getattr(need, name))}" for name in ("weights", "optimizer", "activations"))
    how = " even with activation checkpointing" if sized.footprint.checkpointing else ""
    has = f"{as_size(room.free + room.swap)}{'' if device == 'cpu' else ' free'}"
    lines = [
        f"This will probably not fit. A process needs about {as_size(need.tensors)}{how}, and has {has} on {device}.",
        f"That is {parts}.",
    ]
    if work.longest:
        in_pass = f", and a pass holds {work.at_once}" if work.at_once else ""
        lines[-1] += f" The longest example has {work.longest:,} tokens{in_pass}."
    if remedies := list(_remedies(job, sized, room)):
        width = max(len(words) for words, _ in remedies)
        lines += ["Each of these would fit:"]
        lines += [f"  {words:<{width}}  about {as_size(room.need(changed))}" for words, changed in remedies]
    else:
        lines += ["No setting would make it fit. Use a smaller model, or devices with more memory."]
    return "\n".join(lines)


def _remedies(job: Job, sized: SizedJob, room: Room) -> Iterator[tuple[str, SizedJob]]:
    """Settings that fit. For each way to hold the weights, it is the least change to the passes that does."""
    for words, weights in [([], sized), *_with_adapters(job)]:
        for more, changed in _smaller_passes(job, _checkpointed(job.config, weights)):
            if room.fits(changed):
                yield " ".join([*words, *more]), changed
                break
    if job.args.device.type == "cuda":
        for count in (count for count in _DEVICE_COUNTS if count > job.args.world_size or _holds_whole_model(sized)):
            shared = _checkpointed(job.config, sized).with_footprint(sharding=Sharding(*[1 / count] * 3))
            shared = replace(shared, other_models=sized.other_models // count)
            if count >= job.args.world_size and room.fits(shared):
                yield f"{count} such devices, with accelerate_configs/deepspeed_zero3.yaml", shared
                break


def _holds_whole_model(sized: SizedJob) -> bool:
    return sized.footprint.sharding.weights == 1


def _with_adapters(job: Job) -> Iterator[tuple[list[str], SizedJob]]:
    current = job.config.peft
    for name in {"none": ("lora", "qlora"), "lora": ("qlora",), "qlora": ()}[current.name]:
        plan = replace(job.model, peft=PeftConfig.model_validate(_LORA | current.options | {"name": name}))
        try:
            yield [f"peft={name}"], SizedJob.of(job, plan)
        except UserError:  # This model takes no such adapter.
            return


def _smaller_passes(job: Job, sized: SizedJob) -> Iterator[tuple[list[str], SizedJob]]:
    """Ever smaller ones. Cutting the examples comes last."""
    words: list[str] = []
    yield words, sized
    if sized.can_checkpoint and not sized.footprint.checkpointing:
        words, sized = ["args.activation_checkpointing=true"], sized.with_footprint(checkpointing=True)
        yield words, sized
    work = sized.work
    fewest = 2 if traits_of(trainer_class(job.config.trainer)).loss_depends_on_batch else 1
    if work.at_once and work.at_once > fewest and job.args.gradient_accumulation_steps * work.at_once % fewest == 0:
        words, sized = [*words, f"args.per_device_train_batch_size={fewest}"], sized.with_work(at_once=fewest)
        yield words, sized
    # An example may hold several texts, such as a pair's two sides, and the limit is for each.
    encoder, train = job.data.encoder, job.data.train
    if job.config.method.takes_media:  # A picture or a clip is never cut.
        return
    texts = max(len(encoder.sequences(train[0])), 1) if encoder and has_length(train) else 1
    for length in (2**power for power in range(17, 7, -1)):
        if (longest := length * texts) < work.longest:
            yield [*words, f"data.max_length={length}"], sized.with_work(longest=longest, mean=min(work.mean, longest))


def _warn_of_unquantised_experts(job: Job, sized: SizedJob) -> None:
    footprint = sized.footprint
    if job.config.peft.name == "qlora" and (experts := footprint.size.fused_experts):
        log.warning(
            "peft=qlora quantises only linear layers. This model's fused experts, %.0f%% of its weights, stay in %d "
            "bits and take %s.",
            *(100 * experts / footprint.size.frozen, 8 * footprint.weight_size),
            as_size(experts * footprint.weight_size),
        )
