"""Score a saved model, and its base, on held-out examples. The method's own Trainer gives the loss and the measures."""

import contextlib
import gc
import math
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers

from hftrain.batching.media_trainer import MediaTrainer
from hftrain.batching.trainer import StepTrainer
from hftrain.config.schema import Config, ModelConfig, PeftConfig
from hftrain.console import log
from hftrain.data.encoder import CannotPrompt, Encoder
from hftrain.data.media_encoder import MediaEncoder
from hftrain.data.prepare import load_data
from hftrain.data.prepared import PreparedData
from hftrain.devices.arguments import evaluation_arguments
from hftrain.errors import UserError
from hftrain.evaluation.estimates import estimate_of
from hftrain.evaluation.reply_metrics import ReplyMetrics
from hftrain.evaluation.shown_examples import media_samples, worst_examples
from hftrain.generation.sampling import Reply
from hftrain.models.load import grow_embeddings, load_saved, use_padding_token
from hftrain.models.quantised import is_prequantised
from hftrain.models.trainable import ModelPlan, check_vocabulary
from hftrain.progress import counting
from hftrain.runs.quality import quality_scores
from hftrain.runs.review import Estimate
from hftrain.saved import SavedModel
from hftrain.trainers import check_trainer, initial_model, make_trainer, plan_model
from hftrain.traits import trainer_class, traits_of


@dataclass
class Scored:
    scores: dict[str, float | None]
    replies: list[Reply]
    worst: list[dict[str, Any]]
    guessed: dict[str, str]
    """What the model made of each picture or clip."""
    estimate: Estimate | None


def score_with_base(saved: SavedModel) -> dict[str, Any]:
    """What `hftrain evaluate --json` prints."""
    config, settings = saved.config, saved.config.evaluation
    transformers.set_seed(config.seed)
    check_trainer(config)
    with tempfile.TemporaryDirectory() as scratch:
        args = evaluation_arguments(config, traits_of(trainer_class(config.trainer)).loss_depends_on_batch, scratch)
        data = load_data(config, trained=saved.model_config())
        if not data.eval:
            remedy = "Name some, as in data.eval=test.jsonl."
            if config.dataset:
                remedy = "Have dataset._target_ return {'train': ..., 'eval': ...}."
            raise UserError(f"There is no held-out data to score. {remedy}")
        plan, metrics = plan_model(config, data), None
        if settings.names:
            metrics = ReplyMetrics.of(config, data, settings.max_examples)
        elif plan.kind.generates and data.encoder and not config.model.target:
            with contextlib.suppress(CannotPrompt):  # Nobody asked for replies, and the loss needs none.
                metrics = ReplyMetrics.of(config, data, settings.samples)

        log.info("Scoring %s", saved.name)
        if not config.model.target:
            check_vocabulary(plan, data.summary.get("max_token_id", 0))
        score = partial(_score, config=config, args=args, data=data, metrics=metrics)
        trained = score(load_saved(saved.name, plan.kind, config.model, **plan.loading_options(args)), plan)
        base = None
        if saved.base:
            gc.collect()
            log.info("Scoring %s", saved.base_name)
            plan = _base_plan(saved.base, plan, args)
            base = score(initial_model(plan, args, saved.base_weights), plan, is_base=True)
    samples = metrics.samples(trained.replies, base.replies if base else None) if metrics else []
    if isinstance(data.encoder, MediaEncoder):
        samples = media_samples(
            data.eval, data.encoder, settings.samples, trained.guessed, base.guessed if base else None
        )
    return trained.scores | {
        "base": base and base.scores,
        "model": saved.name,
        "base_model": saved.base_name,
        "data": {
            "sources": list(data.eval),
            "examples": data.held_out_count,
            "answered": len(trained.replies),
            "trained_on": data.summary.get("eval_overlap") if config.data.train else None,
            "fingerprint": data.summary.get("eval_fingerprint", "")[:12],
        },
        "generation": metrics and {"max_new_tokens": metrics.max_new_tokens},
        "samples": samples,
        "worst": trained.worst,
        "estimate": trained.estimate,
        "base_estimate": base and base.estimate,
    }


def _base_plan(base: ModelConfig, plan: ModelPlan, args: Any) -> ModelPlan:
    """As the run began with it, new head included."""
    # A new LoRA adapter would change nothing but the speed. Without it, the weights must take no more memory.
    needs_adapter = plan.settings.target or is_prequantised(plan.model_config())  # Trainer refuses it bare.
    peft = PeftConfig() if plan.peft.name == "lora" and not needs_adapter else plan.peft
    settings = base.model_copy(update={"dtype": str(plan.dtype(args)).removeprefix("torch.")})
    return replace(plan, settings=settings, peft=peft)


def _score(
    model: Any,
    plan: ModelPlan,
    config: Config,
    args: Any,
    data: PreparedData,
    metrics: ReplyMetrics | None,
    is_base: bool = False,
) -> Scored:
    if not config.model.target:  # A base model may lack tokens that the trained one was given.
        grow_embeddings(model, data.summary.get("max_token_id", 0) + 1)
        use_padding_token(model, data.tokenizer)
    transformers.set_seed(config.seed)
    trainer = make_trainer(config, model, plan, args, data)
    trainer.callback_handler.callbacks = []  # They report on a run, and there is none.
    if is_base and config.data.train and isinstance(trainer, StepTrainer) and (head := trainer.start_head()):
        log.info("Its new head starts from %s.", head)
    scores, replies = trainer.evaluate(), []
    if metrics and metrics.questions:
        with counting("Answering", len(metrics.questions)) as advance:
            replies = metrics.answer(trainer, lambda count: advance(count * args.world_size))
        scores |= metrics.score(replies)
        if metrics.settings.names and (cut := sum(not reply.stopped for reply in replies)):
            log.info(
                "%d of %d replies were cut at evaluation.max_new_tokens=%d.", cut, len(replies), metrics.max_new_tokens
            )
    worst, guessed = [], trainer.guessed if isinstance(trainer, MediaTrainer) else {}
    is_readable = data.encoder or (isinstance(trainer, StepTrainer) and data.tokenizer is not None)
    if is_readable and hasattr(trainer, "example_losses"):
        encoder = data.encoder or Encoder(config, data.tokenizer, 0)
        worst = worst_examples(trainer.example_losses, data, encoder, config.evaluation.samples, guessed)
    finite = {name: value if math.isfinite(value) else None for name, value in quality_scores(scores).items()}
    return Scored(finite, replies, worst, guessed, estimate_of(trainer, scores, metrics, replies, data.held_out_count))
