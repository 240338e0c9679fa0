"""final/ through transformers' own loaders, against what the run logged."""

import shutil

import peft
import pytest
import torch
import transformers

import hftrain
from hftrain.cli.main import main
from hftrain.publish.base_copy import BASE_WEIGHTS
from tests import reference, tiny
from tests.tiny import load_trained

CHAT = [{"role": "user", "content": "what is red"}, {"role": "assistant", "content": "red"}]


def train(tmp_path, *overrides, rows=({"messages": CHAT},), **settings):
    base = tiny.save_model(tmp_path / "base", initializer_range=0.2, **settings)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "done.jinja").write_text(tiny.CHATML.replace("<|im_end|>", "<|done|>"))
    common = [f"model.name={base}", f"data.train={data}", f"data.eval={data}", f"output_dir={tmp_path / 'run'}"]
    return hftrain.train([*common, "train_batch_size=2", "args.max_steps=2", "args.learning_rate=1e-2", *overrides])


def answer_loss(model, tokenizer):
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]  # The last line break is not trained.
    labels = [-100] * len(prompt) + ids[len(prompt) :]
    return reference.step_loss(model, [{"input_ids": ids, "labels": labels}]).item()


@pytest.mark.parametrize("rows", [320, 328], ids=["grown", "spare rows"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("tuning", ["peft=none", "peft=lora"])
@pytest.mark.slow_after(2)
def test_added_tokens_work_in_every_loader(tuning, tied, rows, tmp_path):
    tokens = [f"model.chat_template={tmp_path / 'done.jinja'}", "model.new_tokens=['<unused>']"]
    result = train(tmp_path, tuning, *tokens, tie_word_embeddings=tied, vocab_size=rows)
    final = str(result.model_dir)
    pipe = transformers.pipeline("text-generation", final)
    assert pipe(CHAT[:1], max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"
    assert pipe.tokenizer.convert_tokens_to_ids("<|done|>") in pipe.model.generation_config.eos_token_id
    main(["export", final, str(tmp_path / "merged")])
    assert not (tmp_path / "merged" / BASE_WEIGHTS).exists()
    models = [pipe.model, load_trained(final), transformers.pipeline("text-generation", str(tmp_path / "merged")).model]
    if tuning == "peft=lora":
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained(final))
    for model in models:
        assert answer_loss(model, pipe.tokenizer) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        (["model.config.rms_norm_eps=0.1"], False),
        (["model.new_tokens=['is red']", "peft.modules_to_save=[embed_tokens,lm_head]"], False),
        (["model.new_tokens=['is red']", "peft.modules_to_save=[embed_tokens,lm_head]"], True),
        (["model.new_tokens=['is red']", "peft.modules_to_save=[lm_head]"], False),
    ],
    ids=str,
)
def test_other_adapters_that_change_their_base_work_in_a_pipeline(settings, tied, tmp_path):
    result = train(tmp_path, "peft=lora", "data.special_tokens=parse", *settings, tie_word_embeddings=tied)
    pipe = transformers.pipeline("text-generation", str(result.model_dir))
    assert answer_loss(pipe.model, pipe.tokenizer) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_new_tokens_in_half_of_a_tied_pair_are_refused(tmp_path):
    settings = ["peft=lora", "model.new_tokens=['<new>']", "peft.modules_to_save=[lm_head]"]
    with pytest.raises(hftrain.UserError, match="lm_head, or neither"):
        train(tmp_path, *settings, tie_word_embeddings=True)


def test_a_classifiers_adapter_works_in_a_pipeline(tmp_path):
    rows = [{"text": text, "label": text} for text in ("red", "cat", "two")]
    result = train(tmp_path, "method=classify", "peft=lora", "model.new_tokens=['<unused>']", rows=rows)
    pipe = transformers.pipeline("text-classification", str(result.model_dir), top_k=None)
    scores = [next(one["score"] for one in pipe([row["text"]])[0] if one["label"] == row["label"]) for row in rows]
    assert -torch.tensor(scores).log().mean().item() == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_an_adapter_that_was_saved_without_its_base_still_loads_and_can_be_given_one(tmp_path):
    result = train(tmp_path, "peft=lora", f"model.chat_template={tmp_path / 'done.jinja'}")
    bare = shutil.copytree(
        result.model_dir, tmp_path / "bare", ignore=shutil.ignore_patterns(BASE_WEIGHTS, "config.json")
    )
    main(["export", str(bare), str(tmp_path / "whole"), "--adapter"])
    pipe = transformers.pipeline("text-generation", str(tmp_path / "whole"))
    for model in (pipe.model, load_trained(bare)):
        assert answer_loss(model, pipe.tokenizer) == pytest.approx(result.metrics["eval_loss"], abs=1e-4)


def test_an_ordinary_adapter_stays_small(lora_run):
    assert not (lora_run / "final" / BASE_WEIGHTS).exists()
    assert transformers.pipeline("text-generation", str(lora_run / "final"))(CHAT[:1], max_new_tokens=1)
