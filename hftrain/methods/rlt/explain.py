"""A hook that has a trained RLT teacher write a student's training data."""

import json
from collections.abc import Iterator
from typing import Any

from hftrain.config.schema import Config, ModelConfig
from hftrain.console import log
from hftrain.data.mixing import Mixture
from hftrain.data.prepare import load_data
from hftrain.devices.patches import fit_to_trl_head
from hftrain.errors import UserError
from hftrain.generation.sampling import generate
from hftrain.methods.rlt.layout import STUDENT_SYSTEM, cut_explanation, student_answer, with_system
from hftrain.methods.rlt.teacher import RltArguments, RltEncoder, RltTrainer, StudentReward
from hftrain.models.kinds import CausalLm
from hftrain.models.load import load_for_inference
from hftrain.models.merging import merged
from hftrain.result import RunResult
from hftrain.traits import trainer_class, traits_of

_QUESTIONS_AT_ONCE = 32


def explain(result: RunResult, candidates: int = 4, batch_size: int = 16, file: str = "explanations.jsonl") -> None:
    """For each training question, keep the best of `candidates` explanations, as a chat in the student's layout."""
    config = Config.model_validate(result.config)
    if not issubclass(traits_of(trainer_class(config.trainer)), RltTrainer) or result.model_dir is None:
        raise UserError("The explain hook needs method=rlt and save_final_model=true.")
    path = result.output_dir / file
    partial = path.with_name(path.name + ".partial")
    written = questions = 0
    with partial.open("w", encoding="utf-8") as stream:
        for row in _best_rows(config, result, candidates, batch_size):
            questions += 1
            if row:
                written += 1
                stream.write(json.dumps(row, ensure_ascii=False) + "\n")
    if not written:
        partial.unlink()
        raise UserError("No explanation reached its closing tag. Raise args.max_completion_length, or warm up longer.")
    partial.replace(path)
    if written < questions:
        log.warning(
            "%d question(s) are left out: none of their explanations reached its closing tag.", questions - written
        )
    log.info("Wrote %d explanations to %s. Train a student on them with recipe=rlt_student.", written, path)


def _best_rows(config: Config, result: RunResult, candidates: int, batch_size: int) -> Iterator[dict[str, Any] | None]:
    from trl.trainer.utils import add_fused_lm_head

    data = load_data(config)
    tokenizer = data.tokenizer
    assert isinstance(data.encoder, RltEncoder)
    examples = data.train.examples if isinstance(data.train, Mixture) else data.train  # Each question once.
    temperature, limit = (
        config.args.get(n, getattr(RltArguments, n)) for n in ("temperature", "max_completion_length")
    )
    device = "cpu" if config.args.get("use_cpu") else None
    names = str(result.model_dir), config.trainer.options["student"]
    settings = ModelConfig(dtype=config.model.dtype, trust_remote_code=config.model.trust_remote_code)
    teacher, student = (merged(load_for_inference(name, CausalLm(), settings, device)) for name in names)
    for model in (teacher, student):
        fit_to_trl_head(model)
        add_fused_lm_head(model, temperature=temperature)
    weights = {name: value for name, value in config.trainer.options.items() if name not in ("student", "rewards")}
    score = StudentReward(data.encoder.layouts, **weights)

    for start in range(0, len(examples), _QUESTIONS_AT_ONCE):
        chunk = [examples[at] for at in range(start, min(start + _QUESTIONS_AT_ONCE, len(examples)))]
        prompts = [example["input_ids"] for example in chunk for _ in range(candidates)]
        replies = generate(teacher, prompts, data.stop_token_ids, limit, batch_size, temperature, config.seed + start)
        texts = tokenizer.batch_decode([reply.ids for reply in replies], skip_special_tokens=True)
        for at, example in enumerate(chunk):
            closed = [text for text in texts[at * candidates : (at + 1) * candidates] if cut_explanation(text)[1]]
            if not closed:
                yield None
                continue
            reward, best = max((score(teacher, student, [example], [text])[0], text) for text in closed)
            answer = {"role": "assistant", "content": student_answer(cut_explanation(best)[0], example["reference"])}
            yield {
                "messages": [*with_system(STUDENT_SYSTEM, json.loads(example["question"])), answer],
                "reward": reward,
            }
        log.info("Explained %d of %d questions", start + len(chunk), len(examples))
