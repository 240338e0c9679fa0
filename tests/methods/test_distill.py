"""`method=distill` against plain PyTorch, one example at a time."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from torch.distributions import Categorical, kl_divergence

import hftrain
from hftrain.errors import UserError
from hftrain.methods.distill import DistillTrainer, distill_trainer, teacher
from hftrain.runs.folder import read_metrics
from scripts.kill_cases import ZERO3
from tests import families, tiny
from tests.methods import cases
from tests.processes import ROOT, free_port
from tests.tasks.test_contract import assert_same_run

ONE_STEP = ["args.optim=sgd", "args.learning_rate=1", "args.max_grad_norm=0", "args.max_steps=1"]
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="session")
def wider(tmp_path_factory):
    """Another family, with a soft cap, and with rows in its head that no token has."""
    settings = {"hidden_size": 48, "vocab_size": 384, "final_logit_softcapping": 2.0}
    return families.save_family(tmp_path_factory.mktemp("teacher"), "gemma2", **settings)


@pytest.fixture
def words(tiny_llama, wider, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chat_rows(8))
    return [
        *("method=distill", f"model.name={tiny_llama}", f"trainer.teacher={wider}", f"output_dir={tmp_path / 'run'}"),
        *(f"data.train={rows}", f"data.eval={rows}", "train_batch_size=8", "args.logging_steps=1"),
        "args.eval_on_start=false",
    ]


def mean_terms(student, taught_by, examples, kind="forward_kl", temperature=1.0):
    """The divergence and the ordinary loss."""
    gaps, losses = [], []
    for example in examples:
        ids, labels = torch.tensor([example["input_ids"]]), torch.tensor(example["labels"][1:])
        own, taught = (model(input_ids=ids).logits[0, :-1, :320][labels != -100] for model in (student, taught_by))
        q, p = Categorical(logits=own / temperature), Categorical(logits=taught.detach() / temperature)
        m = Categorical((p.probs + q.probs) / 2)
        pairs = {"forward_kl": [(p, q)], "reverse_kl": [(q, p)], "jsd": [(p, m), (q, m)]}[kind]
        gaps.append(sum(kl_divergence(*pair) for pair in pairs) / len(pairs) * temperature**2)
        losses.append(-Categorical(logits=own).log_prob(labels[labels != -100]))
    return torch.cat(gaps).mean(), torch.cat(losses).mean()


def assert_stepped(result, model, loss):
    loss.backward()
    assert read_metrics(result.output_dir)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for (name, weight), trained in zip(model.named_parameters(), load(result.model_dir).parameters(), strict=True):
        torch.testing.assert_close(weight - trained, weight.grad, rtol=1e-3, atol=1e-6, msg=name)


@pytest.mark.parametrize(
    ("kind", "temperature", "share", "setting"),
    [
        ("forward_kl", 1.0, 0.0, "packing.token_budget=4096"),
        ("forward_kl", 2.0, 0.3, "packing.token_budget=16"),
        ("reverse_kl", 0.5, 0.0, "args.activation_checkpointing=true"),
        ("jsd", 2.0, 0.5, "packing.enabled=false"),
    ],
)
@pytest.mark.slow_after(1)
def test_the_loss_and_the_gradients(kind, temperature, share, setting, words, tiny_llama, wider):
    options = [f"trainer.divergence={kind}", f"trainer.temperature={temperature}", f"trainer.label_weight={share}"]
    result = hftrain.train([*words, *ONE_STEP, *options, setting])
    examples, student = list(hftrain.inspect(words)._inspection.data.train), load(tiny_llama)
    gap, plain = mean_terms(student, load(wider), examples, kind, temperature)
    assert_stepped(result, student, (1 - share) * gap + share * plain)
    gap, plain = mean_terms(load(result.model_dir), load(wider), examples)
    assert [result.metrics["eval_kl"], result.metrics["eval_loss"]] == pytest.approx([gap.item(), plain.item()], 1e-4)


def test_only_a_chunk_of_logits_is_held(words, tiny_llama, wider, monkeypatch):
    own, sizes = distill_trainer.divergence, []
    monkeypatch.setitem(distill_trainer._CHUNK_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(
        distill_trainer, "divergence", lambda kind, *rest: sizes.append(len(rest[0])) or own(kind, *rest)
    )
    documents = [{"text": " ".join(tiny.WORDS[start:] * 5)} for start in range(3)]
    words = [word for word in words if not word.startswith("data.")]
    result = hftrain.train([*words, *ONE_STEP], train_data=documents)
    assert max(sizes) == 64 and len(sizes) > 3
    examples, student = hftrain.inspect(words, train_data=documents)._inspection.data.train, load(tiny_llama)
    assert_stepped(result, student, mean_terms(student, load(wider), examples)[0])


def test_its_own_samples_are_judged_and_the_datas_answers_are_learnt(words, tiny_llama, wider, monkeypatch):
    own, steps = DistillTrainer._with_samples, []
    monkeypatch.setattr(DistillTrainer, "_with_samples", lambda *given: steps.append(own(*given)) or steps[-1])
    options = ["trainer.answers=student", "trainer.max_new_tokens=5", "trainer.label_weight=0.25"]
    result = hftrain.train([*words, *ONE_STEP, *options, "trainer.divergence=reverse_kl"])
    sampled, given, student = steps[0][:8], steps[0][8:], load(tiny_llama)
    for one, other in zip(sampled, given, strict=True):
        start = one["labels"].count(-100)
        assert one["input_ids"][:start] == other["input_ids"][:start] and one["input_ids"] != other["input_ids"]
        assert other["labels"][start - 1] == -100 != other["labels"][start]
    gap, plain = mean_terms(student, load(wider), sampled, "reverse_kl")[0], mean_terms(student, student, given)[1]
    assert_stepped(result, student, 0.75 * gap + 0.25 * plain)


def test_an_adapter_on_the_teachers_base_loads_the_weights_once(words, tiny_llama, sft_adapter, monkeypatch):
    monkeypatch.setattr(teacher, "load_saved", None)
    settings = [f"model.name={sft_adapter}", f"trainer.teacher={tiny_llama}", "peft=lora", "packing.token_budget=16"]
    result = hftrain.train([*words, *settings, "args.max_steps=6", "args.learning_rate=1e-2"])
    examples = list(hftrain.inspect(words)._inspection.data.train)
    before, after = (
        mean_terms(tiny.load_trained(run / "final"), load(tiny_llama), examples)[0].item()
        for run in (sft_adapter, result.output_dir)
    )
    assert [read_metrics(result.output_dir)[0]["loss"], result.metrics["eval_kl"]] == pytest.approx(
        [before, after], 1e-3
    )
    assert after < before / 2


def test_a_teacher_that_cannot_be_packed_and_one_that_is_a_run(words, sft_adapter, tiny_llama, tmp_path, capsys):
    examples = list(hftrain.inspect(words)._inspection.data.train)
    recurrent = families.save_family(tmp_path / "lfm2", "lfm2")
    for name, model in ((recurrent, load(recurrent)), (sft_adapter, tiny.load_trained(sft_adapter / "final"))):
        result = hftrain.train(
            [*words, *ONE_STEP, f"trainer.teacher={name}", f"output_dir={tmp_path / f'by-{name.name}'}"]
        )
        assert_stepped(result, student := load(tiny_llama), mean_terms(student, model, examples)[0])
    assert capsys.readouterr().err.count("Teacher    needs padded batches") == 1


def test_a_missing_or_foreign_teacher_is_refused(words, tiny_bert, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    for name, message in (("null", "needs trainer.teacher"), (other, "another tokenizer"), (tiny_bert, "is a bert")):
        with pytest.raises(UserError, match=message):
            hftrain.train([*words, f"trainer.teacher={name}"])


@pytest.mark.parametrize("setting", ["peft.init_lora_weights=pissa", "peft.bias=all"])
@pytest.mark.slow_after(1)
def test_an_adapter_that_changes_its_base_leaves_the_teacher_as_it_was(setting, words, tmp_path, capsys):
    base = families.save_family(tmp_path / "base", "qwen2")
    words = [*words, f"model.name={base}", f"trainer.teacher={base}", "peft=lora", setting, "args.learning_rate=1e-2"]
    result = hftrain.train([*words, "trainer.label_weight=0.5"])
    examples = list(hftrain.inspect(words)._inspection.data.train)
    gap = mean_terms(tiny.load_trained(result.model_dir), load(base), examples)[0]
    assert result.metrics["eval_kl"] == pytest.approx(gap.item(), rel=1e-3)
    assert "nothing to learn" not in capsys.readouterr().err
    hftrain.train([*words, "dry_run=true"])
    assert "nothing to learn" in capsys.readouterr().err


def test_a_student_samples_only_what_the_teacher_can_read(words, tiny_llama, wider, monkeypatch):
    own, steps = DistillTrainer._with_samples, []
    monkeypatch.setattr(DistillTrainer, "_with_samples", lambda *given: steps.append(own(*given)) or steps[-1])
    words = [word for word in words if not word.startswith("data.")] + [*ONE_STEP, "trainer.answers=student"]
    words += [f"model.name={wider}", f"trainer.teacher={tiny_llama}", "trainer.max_new_tokens=20"]
    documents = [{"text": " ".join(tiny.WORDS[start : start + 6])} for start in range(4)]
    hftrain.train(words, train_data=documents)
    assert max(max(row["input_ids"]) for row in steps[0]) < 320
    assert all(row["labels"].count(-100) >= 3 for row in steps[0])


def test_what_the_teacher_cannot_judge_is_refused(words, tmp_path):
    short = tiny.save_model(tmp_path / "short", max_position_embeddings=8)
    for settings, message in (
        ([f"trainer.teacher={short}"], "has a context of 8 tokens"),
        (["model.new_tokens=[<new>]"], "lacks some of the student's tokens, such as <new>"),
        (["trainer.answers=student", "data.train_on=everything"], "where an answer starts"),
    ):
        with pytest.raises(UserError, match=message):
            hftrain.train([*words, *settings])


def test_a_replaced_teacher_is_a_changed_setting(words, tmp_path):
    words = [*words, f"trainer.teacher={tiny.save_model(tmp_path / 'teacher')}"]
    hftrain.train([*words, "args.max_steps=1"])
    tiny.save_model(tmp_path / "teacher", initializer_range=0.5)
    with pytest.raises(UserError, match=r"trainer\.teacher \(content\)"):
        hftrain.train([*words, "args.max_steps=2"])


@pytest.mark.slow
def test_sampling_resumes_exactly_and_evaluate_agrees(words, broken_and_whole):
    settings = ["trainer.answers=student", "trainer.max_new_tokens=4", "peft=lora", "peft.lora_dropout=0.1"]
    resumed, whole = broken_and_whole([*words, *settings, "train_batch_size=3", "args.max_steps=4"])
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)
    scores = hftrain.evaluate(whole.output_dir)
    assert scores["base"]["eval_kl"] > scores["eval_kl"] == pytest.approx(whole.metrics["eval_kl"], rel=1e-4)
    assert "prediction" in hftrain.predict(whole.model_dir, [{"prompt": "red"}], ["evaluation.max_new_tokens=2"])[0]


@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
@pytest.mark.slow
def test_two_processes_train_as_one_does(engine, words, tmp_path):
    """With 7 examples a step, the epoch's last leaves a rank idle."""
    (tmp_path / "zero.json").write_text(json.dumps(ZERO3))
    words = [*words, *ONE_STEP, "args.learning_rate=0.1", "args.max_steps=3", "train_batch_size=7"]
    words += ["trainer.answers=student", "trainer.max_new_tokens=3", "trainer.label_weight=0.5"]
    spread = ["packing.token_budget=32", *([f"args.deepspeed={tmp_path / 'zero.json'}"] * (engine == "deepspeed"))]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    launch += [f"--master_port={free_port()}", "-m", "hftrain", *words, *spread]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    assert_same_run(tmp_path / "run", hftrain.train([*words, f"output_dir={tmp_path / 'alone'}"]).output_dir, "eval_kl")
