"""DPO, KTO and GRPO: the tokens, the reference model and the rewards."""

import pytest
import torch
import trl
from torch.nn import functional

import hftrain
from hftrain.build import plan_job
from hftrain.config.compose import load_config
from hftrain.errors import UserError
from hftrain.evaluation import rewards
from hftrain.runs.folder import read_metrics
from hftrain.trainers import initial_model
from tests import tiny
from tests.methods import cases
from tests.tiny import load_trained


def answer_log_probability(model, prompt, answer):
    return cases.token_log_probabilities(model, prompt + answer)[len(prompt) - 1 :].sum()


@pytest.mark.parametrize("settings", [[], ["args.activation_checkpointing=true", "peft=lora"]])
@pytest.mark.slow_after(1)
def test_packed_dpo_equals_trl_on_padded_batches(settings, case, sft_adapter, tiny_llama):
    found = []
    for enabled in (True, False):
        words = [*case("dpo"), f"packing.enabled={enabled}", "args.loss_type=[sigmoid,ipo]", "args.ld_alpha=0.5"]
        words += ["args.optim=sgd", "args.use_weighting=true", "args.learning_rate=1.0", "args.save_strategy=no"]
        words += ["args.eval_on_start=false"]  # Every margin is zero then, and rounding decides the accuracy.
        trainer = cases.trainer_for([*words, f"model.name={sft_adapter}", *settings])
        computed = []
        trainer.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, __, to=computed: to.append(ids[0].numel())
        )
        trainer.train()
        logged = [
            {k: v for k, v in row.items() if "second" not in k and "time" not in k} for row in trainer.state.log_history
        ]
        found.append((trainer.model.state_dict(), logged[:-1], computed[-1]))
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-5, rtol=0)
    for packed, padded in zip(found[0][1], found[1][1], strict=True):
        assert packed == pytest.approx(padded, abs=1e-4, rel=1e-3)
    assert found[0][2] < found[1][2] * 0.6


def test_the_tokens_are_trls_own_up_to_the_stop_token(case):
    trainer = cases.trainer_for(case("dpo"))
    from datasets import Dataset

    def chat(role, text):
        return [{"role": role, "content": text}]

    rows = [
        {key: chat("user" if key == "prompt" else "assistant", text) for key, text in row.items()}
        for row in cases.rows("dpo", 12)
    ]
    theirs = trl.DPOTrainer._prepare_dataset(
        trainer, Dataset.from_list(rows), trainer.processing_class, trainer.args, ""
    )
    newline = trainer.processing_class.encode("\n")
    for ours, expected in zip(trainer.train_dataset, theirs, strict=True):
        assert ours["prompt_ids"] == expected["prompt_ids"]
        assert [ours[side] + newline for side in ("chosen_ids", "rejected_ids")] == [
            expected[side] for side in ("chosen_ids", "rejected_ids")
        ]


@pytest.mark.parametrize("method", ["dpo", "kto", "reward"])
def test_trl_cuts_and_drops_nothing_by_itself(method, case, tmp_path):
    row = {"prompt": "red", "chosen": "yes " * 1100 + "one", "rejected": "no"}
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [row])
    words = [*case(method), f"data.train={data}", "data.eval=null", "model.config.max_position_embeddings=2048"]
    trainer = cases.trainer_for(words)
    assert trainer.data_collator(list(trainer.train_dataset))["input_ids"].shape[1] > 1100
    trainer = cases.trainer_for([*words, "data.max_length=64"])
    assert trainer.data_collator(list(trainer.train_dataset))["input_ids"].shape[1] == 64


@pytest.mark.parametrize(
    "settings", [["peft=none"], ["peft=lora"], ["peft=lora", "args.precompute_ref_log_probs=true"]]
)
@pytest.mark.slow_after(1)
def test_the_dpo_reference_is_the_sft_model_also_after_a_resume(settings, case, sft_adapter, broken_and_whole):
    words = [*case("dpo"), f"model.name={sft_adapter}", *settings]
    resumed, _ = broken_and_whole(words)
    trainer = cases.trainer_for(words, resumed.model_dir)
    policy, reference = load_trained(resumed.model_dir), load_trained(sft_adapter)

    def reward(example, side):
        parts = example["prompt_ids"], example[side]
        return 0.1 * (answer_log_probability(policy, *parts) - answer_log_probability(reference, *parts))

    margins = torch.stack([reward(row, "chosen_ids") - reward(row, "rejected_ids") for row in trainer.eval_dataset])
    expected = -functional.logsigmoid(margins).mean().item()
    assert expected < 0.68
    assert resumed.metrics["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.parametrize(("method", "distance"), [("kto", "rewards/chosen"), ("grpo", "kl")])
@pytest.mark.slow_after(1)
def test_kto_and_grpo_start_at_their_reference(method, distance, peft, case, sft_adapter, broken_and_whole):
    resumed, whole = broken_and_whole(
        [*case(method), f"model.name={sft_adapter}", f"peft={peft}", "data.shuffle=false"]
    )
    distances = [[row[distance] for row in read_metrics(run.output_dir) if "loss" in row] for run in (resumed, whole)]
    assert distances[0] == distances[1]
    assert abs(distances[0][0]) < 1e-6 and abs(distances[0][-1]) > 1e-3


def test_the_reference_adapter_has_no_dropout(case, tmp_path):
    sft = hftrain.train([*case("sft"), "peft=lora", "peft.lora_dropout=0.5", f"output_dir={tmp_path / 'sft'}"])
    result = hftrain.train([*case("dpo"), f"model.name={sft.output_dir}", "peft=lora", "args.max_steps=1"])
    assert result.metrics["rewards/margins"] == pytest.approx(0, abs=1e-6)


def test_loading_a_reference_leaves_each_ranks_randomness_alone(case):
    job = plan_job(load_config(case("grpo")))
    torch.manual_seed(123)
    before = torch.get_rng_state()
    initial_model(job.model, job.args)
    assert torch.equal(torch.get_rng_state(), before)


def test_grpo_batch_settings_count_completions(case):
    args = plan_job(load_config([*case("grpo"), "train_batch_size=4", "args.per_device_train_batch_size=8"])).args
    assert (args.num_generations, args.gradient_accumulation_steps, args.generation_batch_size) == (4, 2, 16)


def test_several_eval_sources_give_one_loss(case, tmp_path):
    rows = cases.rows("dpo", 6)
    files = [tiny.write_jsonl(tmp_path / f"{at}.jsonl", part) for at, part in enumerate((rows[:2], rows[2:]))]
    assert hftrain.train([*case("dpo"), f"data.eval=[{files[0]},{files[1]}]"]).metrics["eval_loss"] < 0.69


@pytest.mark.parametrize(
    ("method", "words", "named"),
    [
        ("dpo", ["peft=lora", "peft.init_lora_weights=pissa"], "reference model"),
        ("grpo", ["trainer.rewards.a._target_=hftrain.methods.rewards.regex"], "pattern"),
        ("grpo", ["trainer.rewards.a._target_=hftrain.methods.rewards.final_number"], "no number"),
        ("reward", ["hooks.a._target_=hftrain.hooks.lm_eval", "hooks.a.tasks=any"], "causal model"),
    ],
)
def test_settings_that_would_give_a_meaningless_result_are_refused(method, words, named, case):
    with pytest.raises(UserError, match=named):
        hftrain.train([*case(method), *words])


def test_a_moving_reference_is_resumed(case, broken_and_whole):
    resumed, whole = broken_and_whole([*case("grpo"), "args.sync_ref_model=true", "args.ref_model_sync_steps=2"])
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)


def test_the_shipped_rewards():
    assert rewards.exact_match([" a\n", "b"], ["a", "a"]) == [1, 0]
    assert rewards.final_number(["so 1,200.", "12"], ["#### 1200", "13"]) == [1, 0]
    assert rewards.valid_json(['{"a": 1}', "{a}"]) == [1, 0]
    assert rewards.regex(["<a>\n</a>", "<a>"], "<a>.*</a>") == [1, 0]
    with pytest.raises(UserError, match=r"data\.columns\.completion"):
        rewards.exact_match(["a"], [None])


class ByTopic:
    calls = []

    def __init__(self, liked):
        self.liked = liked

    async def __call__(self, prompts, topic, reference, **kwargs):
        ByTopic.calls.append((prompts, reference))
        return [float(name == self.liked) for name in topic]


def test_rewards_get_columns_arguments_and_weights(case):
    entries = {
        "words._target_": "hftrain.methods.rewards.regex",
        "words.pattern": "'^'",
        "words.weight": 0.25,
        "topic._target_": f"{__name__}.ByTopic",
        "topic.liked": "colour",
        "topic.weight": 3,
    }
    words = [f"trainer.rewards.{key}={value}" for key, value in entries.items()]
    result = hftrain.train([*case("grpo"), *words, "data.shuffle=false", "args.max_steps=1", "data.eval=null"])
    logged = read_metrics(result.output_dir)[0]
    assert (logged["rewards/words/mean"], logged["rewards/topic/mean"], logged["reward"]) == (1, 0.5, 1.75)
    ((prompts, references),) = ByTopic.calls
    asked = [f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n" for row in cases.rows("grpo", 4)]
    assert prompts == [prompt for prompt in asked for _ in range(4)] and set(references) == {"yes"}


def test_vllm_settings_reach_trl(case, monkeypatch):
    given = {}

    class Engine:
        def __init__(self, **settings):
            given.update(settings)

    monkeypatch.setattr(trl.trainer.grpo_trainer, "VLLMGeneration", Engine)
    settings = ["args.use_vllm=true", "args.vllm_gpu_memory_utilization=0.5", "args.temperature=0.6"]
    cases.trainer_for([*case("grpo"), *settings])
    assert (given["mode"], given["gpu_memory_utilization"], given["temperature"]) == ("colocate", 0.5, 0.6)


def test_a_reward_model_refuses_grouping_by_length(case):
    with pytest.raises(UserError, match="cannot group pairs"):
        hftrain.train([*case("reward"), "args.train_sampling_strategy=group_by_length"])
