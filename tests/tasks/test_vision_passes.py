"""`sft` on vision-language models gives transformers' own loss, gradients and replies, for less work."""

import json
import random
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import hftrain
from hftrain.batching.plan import StepPlan
from hftrain.data.picture_processor import PictureProcessor
from hftrain.devices.patches import processor_without_video
from hftrain.methods.vision_sft.step_pictures import StepPicture
from hftrain.models.vision_language import vision_tower
from hftrain.runs.folder import read_metrics
from scripts.kill_cases import ZERO3
from tests import tiny
from tests.methods import cases
from tests.processes import ROOT, free_port
from tests.publish.cards import use
from tests.tasks import pictures, vision_models
from tests.tasks.test_contract import SGD, assert_same_run

ONE_STEP = [
    "args.optim=sgd",
    "args.learning_rate=1",
    "args.max_grad_norm=0",
    "args.max_steps=1",
    "args.logging_steps=1",
]
every_family = pytest.mark.parametrize("family", vision_models.FAMILIES)
load = transformers.AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda family: vision_models.save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def words(model_of, tmp_path):
    return lambda family: [f"model.name={model_of(family)}", f"output_dir={tmp_path / 'run'}"]


def random_chats(seed, count=12):
    """Three pictures of different shapes, each in many chats, before and after words, in any turn, or not at all."""
    rng, shown = random.Random(seed), pictures.rows(3, seed)

    def turn(role, pictures=0):
        parts = [{"type": "text", "text": " ".join(rng.choices(tiny.WORDS[:3], k=rng.randint(1, 3)))}]
        for _ in range(pictures):
            picture = {"type": "image", "image": rng.choice(shown)["image"]}
            parts.insert(rng.choice([0, 0, 0, len(parts)]), picture)
        return {"role": role, "content": parts}

    chats = []
    for at in range(count):
        history = [turn("user", 1), turn("assistant")] if at % 5 == 4 else []
        chats.append([*history, turn("user", rng.choice([1, 1, 1, 2]) if at % 6 else 0), turn("assistant")])
    return chats


def assert_same_step(words, base, chats, *more):
    result = hftrain.train(
        [*words, *ONE_STEP, f"train_batch_size={len(chats)}", "data.train_on=last_answer", *more],
        train_data=[{"messages": chat} for chat in chats],
    )
    model = load(base).train()
    loss = vision_models.plain_loss(model, processor_without_video(base), chats)
    loss.backward()
    assert read_metrics(result.output_dir)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    trained = dict(load(result.model_dir).named_parameters())
    frozen = set() if "model.vision_tuning=trained" in more else set(vision_tower(model).parameters())
    assert any(weight.grad is not None and weight.grad.any() for weight in vision_tower(model).parameters())
    for name, weight in model.named_parameters():
        expected = torch.zeros_like(weight) if weight.grad is None or weight in frozen else weight.grad
        torch.testing.assert_close(weight - trained[name], expected, rtol=1e-3, atol=1e-5, msg=name)


@every_family
@pytest.mark.parametrize(
    ("seed", "setting"),
    [(0, "packing.token_budget=4096"), (1, "packing.token_budget=24"), (2, "packing.enabled=false")],
)
@pytest.mark.slow_after(1)
def test_the_loss_and_the_gradients_are_those_of_transformers(family, seed, setting, words, model_of, capsys):
    assert_same_step(words(family), model_of(family), random_chats(seed), setting, "model.vision_tuning=trained")
    way = "a pass of its own" if seed == 2 else "rows are padded" if family == "gemma3" else "tokens are computed once"
    assert way in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize("tuning", ["frozen", "trained"])
@pytest.mark.slow_after(1)
def test_activation_checkpointing_changes_nothing_and_the_tower_stays_frozen(family, tuning, words, model_of):
    settings = ["args.activation_checkpointing=true", "packing.token_budget=32", f"model.vision_tuning={tuning}"]
    assert_same_step(words(family), model_of(family), random_chats(3), *settings)


def test_a_model_that_takes_pictures_in_another_way_gets_its_own_pass(words, model_of, monkeypatch, capsys):
    own = StepPicture.encode
    monkeypatch.setattr(StepPicture, "encode", lambda *given: own(*given)[:, :1])  # As if it knew only the first layer.
    assert_same_step(words("qwen3_vl"), model_of("qwen3_vl"), random_chats(4))
    assert "each row has a pass of its own: the model does more" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize("budget", [24, 4096])
@pytest.mark.slow_after(1)
def test_a_picture_is_encoded_once_and_computed_once(family, budget, words):
    shown, pixels, tokens = pictures.rows(3, 0), [], []
    rows = [row | {"prompt": question} for question in vision_models.QUESTIONS for row in shown]

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            vision_tower(model).register_forward_hook(lambda _, __, output: pixels.append(output[0]))
            model.get_input_embeddings().register_forward_pre_hook(lambda _, given: tokens.extend(given[0].flatten()))

    settings = [
        *ONE_STEP,
        "train_batch_size=12",
        f"packing.token_budget={budget}",
        "args.activation_checkpointing=true",
    ]
    result = hftrain.train([*words(family), *settings], train_data=rows, callbacks=[Counting()])
    assert [len(each) for each in pixels] == [1, 1, 1] and not any(each.requires_grad for each in pixels)
    token = load(result.model_dir).config.image_token_id
    assert tokens.count(token) == {"llava": 3 * 16, "gemma3": 12 * 4}[family]


@every_family
def test_replies_are_those_of_generate(family, model_of):
    chats = [chat[:-1] for chat in random_chats(5, 7)]
    settings = ["evaluation.max_new_tokens=6", "data.special_tokens=text"]
    found = hftrain.predict(model_of(family), [{"messages": chat} for chat in chats], settings)
    model, processor = load(model_of(family)), processor_without_video(model_of(family))
    for row, chat in zip(found, chats, strict=True):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        reply = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert row["prediction"] == processor.decode(reply).removesuffix("<|im_end|>").strip()


@every_family
@pytest.mark.parametrize("tuning", ["frozen", "trained"])
@pytest.mark.slow_after(2)
def test_lora_reaches_the_tower_only_when_it_is_trained(family, tuning, words, model_of):
    settings = ["peft=lora", *ONE_STEP, f"model.vision_tuning={tuning}", "save_final_model=false"]
    run = hftrain.train([*words(family), *settings], train_data=vision_models.rows(4, 0)).output_dir
    model = load(model_of(family))
    (tower,) = [name for name, module in model.named_modules() if module is vision_tower(model)]
    names = cases.weights(run / "checkpoint-1")
    assert any(f"{tower}." in name for name in names) == (tuning == "trained") and len(names) > 20


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_text_alone_keeps_the_model_whole_and_packed(family, words, model_of, capsys):
    result = hftrain.train([*words(family), *ONE_STEP], train_data=tiny.chat_rows(8))
    printed = capsys.readouterr().err
    assert "packed rows" in printed and "Pictures " not in printed
    before, after = load(model_of(family)), load(result.model_dir)
    assert before.state_dict().keys() == after.state_dict().keys()
    torch.testing.assert_close(vision_tower(after).state_dict(), vision_tower(before).state_dict(), rtol=0, atol=0)
    assert processor_without_video(result.model_dir).to_dict() == processor_without_video(model_of(family)).to_dict()


def test_text_only_takes_it_for_a_causal_model_as_the_first_release_did(words):
    result = hftrain.train(
        [*words("gemma3"), *ONE_STEP, "peft=lora", "model.vision_tuning=text_only"], train_data=tiny.chat_rows(4)
    )
    assert result.config["method"]["model"] == "causal_lm"
    assert json.loads((result.model_dir / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
    assert len(hftrain.predict(result.model_dir, [{"prompt": "red"}], ["evaluation.max_new_tokens=2"])) == 1


def test_a_stream_of_text_needs_no_processor_and_a_later_picture_finds_it(words, monkeypatch, tmp_path, capsys):
    settings = [*words("gemma3"), *SGD, "data.streaming=true", "data.shuffle=false", "train_batch_size=2"]
    rows = [*tiny.chat_rows(4), *vision_models.rows(2, 0)]
    hftrain.train([*settings, "args.max_steps=3", f"output_dir={tmp_path / 'longer'}"], train_data=rows)
    assert "Pictures   each is encoded once" in capsys.readouterr().err
    monkeypatch.setattr(PictureProcessor, "own", None)
    assert hftrain.train([*settings, "args.max_steps=2"], train_data=rows[:4]).model_dir


@pytest.mark.parametrize("tuning", ["peft=lora", "peft=none"])
@pytest.mark.slow_after(1)
def test_an_adapter_goes_through_a_method_for_text_and_back_to_pictures(tuning, words, tmp_path):
    """Qwen3.5's causal class has no tower, and other names for its layers."""
    rows, short = vision_models.rows(4, 0), [*SGD, "args.max_steps=1", "train_batch_size=4"]
    first = hftrain.train(
        [*words("qwen3_5"), *short, "peft=lora", "model.processor_config.size.longest_edge=400"], train_data=rows
    )
    second = [f"model.name={first.output_dir}", "method=dpo", tuning, f"output_dir={tmp_path / 'dpo'}"]
    second = hftrain.train([*short, *second], train_data=cases.rows("dpo", 4))
    assert "model" in use(second.model_dir)
    third = hftrain.train(
        [*short, f"model.name={second.output_dir}", tuning, f"output_dir={tmp_path / 'last'}"], train_data=rows
    )
    assert processor_without_video(third.model_dir).image_processor.size.longest_edge == 400


def test_a_stored_config_follows_another_model(words, tiny_llama, tmp_path):
    first = hftrain.train([*words("llava"), *ONE_STEP, "data.rows_together=1"], train_data=tiny.chat_rows(4))
    again = [str(first.output_dir / "config.yaml"), f"model.name={tiny_llama}", f"output_dir={tmp_path / 'text'}"]
    assert hftrain.train(again).config["method"]["model"] == "causal_lm"


def test_workers_change_nothing(words, tmp_path):
    common = [*words("qwen2_vl"), *SGD, "train_batch_size=4", "args.max_steps=4"]
    runs = [
        hftrain.train(
            [*common, f"args.dataloader_num_workers={n}", f"output_dir={tmp_path / str(n)}"],
            train_data=vision_models.rows(12, 0),
        )
        for n in (0, 1)
    ]
    torch.testing.assert_close(*(cases.weights(run.model_dir) for run in runs), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_a_shuffle_keeps_a_few_rows_about_a_picture_together(seed):
    subjects = np.array([*"aaaabbbbcc" + "d" * 40, *[""] * 14], object)
    plan = StepPlan(subjects, 8, seed, shuffle=True)
    plan.keep_together(subjects, 4)
    order = plan.order()
    assert sorted(order) == list(range(64))
    text = "".join(subject or "-" for subject in subjects[order])
    assert "aaaa" in text and "bbbb" in text and "cc" in text and "d" * 40 not in text and "-" * 14 not in text
    assert all(len(stretch) % 4 == 0 for stretch in "".join(c if c == "d" else " " for c in text).split())
    plan.epoch = 1
    assert plan.order().tolist() != order.tolist()


@pytest.mark.slow
def test_ranks_without_a_picture_do_not_hang(model_of, tmp_path):
    """Most rows are text, so some ranks, passes and whole steps have no picture. So do some ranks' prompts."""
    rows = [*vision_models.rows(2, 0), *({"prompt": word, "completion": "yes"} for word in tiny.WORDS[:6])]
    rows.append({"images": [row["image"] for row in pictures.rows(2, 1)], "prompt": "what", "completion": "no"})
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    (tmp_path / "zero.json").write_text(json.dumps(ZERO3))
    zero = f"args.deepspeed={tmp_path / 'zero.json'}"
    common = [*SGD, f"data.train={data}", f"data.eval={data}", "train_batch_size=3", "args.max_steps=3"]
    common += ["args.logging_steps=1", "evaluation.metrics=[stop_rate]", "evaluation.max_new_tokens=2"]
    jobs = {
        "ddp": ("qwen2_vl", "model.vision_tuning=trained", "packing.token_budget=16"),
        "padded": ("gemma3", "model.vision_tuning=trained", zero),
        "own": ("qwen2_vl", "packing.enabled=false", zero),
        "frozen": ("llava", "peft=lora", zero),
    }
    jobs = {name: [f"model.name={model_of(family)}", *common, *own] for name, (family, *own) in jobs.items()}
    (tmp_path / "loop.py").write_text(
        "import hftrain, json, sys\nfor each in json.loads(sys.argv[1]): hftrain.train(each)"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    for group in (["ddp"], ["padded", "own", "frozen"]):
        spread = json.dumps([[*jobs[name], f"output_dir={tmp_path / name}"] for name in group])
        command = [*launch, f"--master_port={free_port()}", tmp_path / "loop.py", spread]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=400)
        assert done.returncode == 0, done.stderr[-6000:]
    for name, own in jobs.items():
        alone = hftrain.train([*(word for word in own if word != zero), f"output_dir={tmp_path / f'{name}-alone'}"])
        assert_same_run(tmp_path / name, alone.output_dir, "eval_stop_rate")
