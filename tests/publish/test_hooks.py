import json

import pytest
import torch
import transformers
import yaml

import hftrain
from hftrain.errors import HftrainError, UserError
from tests import tiny
from tests.publish.cards import use

calls = []


def note(result, label):
    calls.append((label, (result.model_dir / "README.md").is_file()))


def plain():
    calls.append("plain")


def hook(name, target, **options):
    return [f"hooks.{name}._target_={target}", *(f"hooks.{name}.{key}={value}" for key, value in options.items())]


def again(run, *overrides):
    return hftrain.train([str(run / "config.yaml"), f"output_dir={run}", *overrides])


def test_hooks_run_once_in_order_and_a_failed_one_is_repeated(full_run, tmp_path):
    calls.clear()
    gate = tmp_path / "gate"
    hooks = [
        *hook("z", f"{__name__}.note", label="first"),
        *hook("gate", "hftrain.hooks.run_command", command=f"[test,-e,{gate}]"),
        *hook("a", f"{__name__}.plain"),
    ]
    with pytest.raises(HftrainError, match="exited with status 1"):
        again(full_run, *hooks)
    assert calls == [("first", True)]
    gate.touch()
    again(full_run, *hooks)
    again(full_run, *hooks)
    assert calls == [("first", True), "plain"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (hook("a", "nowhere.function"), "hooks.a._target_: cannot import"),
        (hook("a", "hftrain.hooks.run_command"), "hooks.a.command is required"),
        (hook("a", "hftrain.hooks.run_command", comand="x"), "Did you mean hooks.a.command"),
        (hook("a", "hftrain.hooks.lm_eval", tasks="x", limt=1), "Did you mean hooks.a.limit"),
        (hook("a", "hftrain.hooks.lm_eval", tasks="x", include_path="gone"), "not a folder"),
    ],
)
def test_a_bad_hook_is_found_before_training(basic, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        hftrain.train([*basic, *overrides])
    assert not (tmp_path / "run").exists()


def test_a_command_gets_the_run_as_variables(full_run, tmp_path):
    run = full_run.rename(tmp_path / "a run; $(true)")
    command = 'printenv HFTRAIN_METRICS > "$HFTRAIN_MODEL_DIR/seen.json"'
    hooks = hook("a", "hftrain.hooks.run_command", command=command)
    result = hftrain.train([str(run / "config.yaml"), f"output_dir='{run}'", *hooks])
    assert json.loads((run / "final" / "seen.json").read_text()) == result.metrics != {}


def test_deleting_checkpoints_keeps_the_best_and_lets_the_run_go_on(basic, chats, tmp_path):
    # Calling the highest loss the best makes the first checkpoint the best.
    best = ["args.metric_for_best_model=loss", "args.greater_is_better=true", "args.load_best_model_at_end=true"]
    overrides = [*basic, *best, f"data.eval={chats}", "args.eval_steps=1", "args.save_steps=1"]
    overrides += hook("tidy", "hftrain.hooks.delete_checkpoints")
    for steps in (4, 6):
        hftrain.train([*overrides, f"args.max_steps={steps}"])
        assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {
            "checkpoint-1",
            f"checkpoint-{steps}",
        }


def test_the_harness_scores_a_local_task(lora_run, tmp_path):
    rows = [{"question": f"what is {word}"} for word in tiny.WORDS[:4]]
    task = {
        "task": "colours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " cat",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "colours.yaml").write_text(yaml.safe_dump(task))

    again(
        lora_run,
        *hook("lm", "hftrain.hooks.lm_eval", tasks="colours", include_path=tmp_path / "tasks", bootstrap_iters=0),
    )

    model, tokenizer = use(lora_run / "final")["model"], transformers.AutoTokenizer.from_pretrained(lora_run / "final")
    [answer] = tokenizer(" cat")["input_ids"]
    logits = torch.cat([model(**tokenizer(row["question"], return_tensors="pt")).logits[:, -1] for row in rows])
    expected = (-logits.log_softmax(-1)[:, answer].mean()).exp().item()
    scored = json.loads((lora_run / "lm_eval.json").read_text())["results"]["colours"]
    assert scored["perplexity,none"] == pytest.approx(expected, rel=1e-4)
