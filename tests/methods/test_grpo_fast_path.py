"""GRPO's fast path gives TRL's loss and gradients on the same completions, and computes each prompt once."""

import random
from collections import Counter

import pytest
import torch

import hftrain
from hftrain.generation.choosing import Cuts, choose
from hftrain.generation.sampling import generate
from hftrain.methods.grpo import GrpoTrainer
from hftrain.packed.forward import Forward
from hftrain.runs.folder import read_metrics
from tests import families, tiny
from tests.methods import cases

SGD = ["args.optim=sgd", "args.learning_rate=0.3", "args.max_grad_norm=0", "args.max_steps=3", "data.eval=null"]


@pytest.fixture
def fixed_completions(monkeypatch):
    """Of mixed length, some cut off. The first group's are all alike, so they have no advantage."""

    def complete(trainer, prompts, *_):
        rng = random.Random(trainer.state.global_step)
        made = [[rng.choice([70, 71, 20, 21]) for _ in range(rng.randint(0, 4))] for _ in prompts]
        return [[*ids, 2][:4] for ids in [[70, 20]] * 4 + made[4:]], None, None

    monkeypatch.setattr(GrpoTrainer, "_generate_single_turn", complete)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            f"args.loss_type={name} args.beta=0"
            for name in ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo")
        ),
        "args.loss_type=luspo args.importance_sampling_level=sequence args.num_iterations=2",
        "args.loss_type=bnpo args.beta=0.5 args.temperature=0.7 packing.token_budget=16",
        "args.beta=0.5 peft=lora args.num_iterations=3 packing.token_budget=16 args.mask_truncated_completions=true",
        "args.beta=0 args.generation_batch_size=32 args.off_policy_mask_threshold=0.01",
        "args.beta=0 args.steps_per_generation=2 args.per_device_train_batch_size=4 args.activation_checkpointing=true",
    ],
)
@pytest.mark.slow_after(1)
def test_the_loss_and_the_gradients_are_trls(settings, case, fixed_completions, tmp_path, capsys):
    words = [*case("grpo"), *SGD, "data.system=what is the one of a red green blue cat dog bird", *settings.split()]
    fast = hftrain.train(words)
    assert "packed rows" in capsys.readouterr().err
    plain = hftrain.train([*words, "packing.enabled=false", f"output_dir={tmp_path / 'plain'}"])
    assert "using TRL's: packing.enabled=false" in capsys.readouterr().err
    torch.testing.assert_close(cases.weights(fast.model_dir), cases.weights(plain.model_dir), rtol=1e-4, atol=2e-5)
    for found, expected in zip(read_metrics(fast.output_dir), read_metrics(plain.output_dir), strict=True):
        assert found.keys() == expected.keys() and expected["grad_norm"] > 1e-3
        for key in expected.keys() - {"entropy", "elapsed", "step_time"}:
            assert found[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), key


def test_rlt_gives_the_same_rewards_and_weights(case, fixed_completions, tmp_path):
    words = [*case("rlt"), *SGD, "packing.token_budget=128", "args.max_steps=2"]
    fast, plain = hftrain.train(words), hftrain.train([*words, "packing.enabled=false", f"output_dir={tmp_path / 'b'}"])
    torch.testing.assert_close(cases.weights(fast.model_dir), cases.weights(plain.model_dir), rtol=1e-3, atol=1e-4)
    assert fast.metrics["reward"] == pytest.approx(plain.metrics["reward"], rel=1e-4)


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.slow_after(1)
def test_training_computes_a_prompt_once_and_skips_groups_with_no_advantage(
    beta, case, fixed_completions, monkeypatch, tmp_path
):
    rows = [{"prompt": f"{word} " + "cat dog " * 10} for word in ("red", "green", "blue", "yes")]
    own, seen = Forward.losses, Counter()

    def counting(forward, model, batch, summed=True):
        seen.update(batch.input_ids.ravel().tolist() if torch.is_grad_enabled() else ())
        return own(forward, model, batch, summed)

    monkeypatch.setattr(Forward, "losses", counting)
    settings = [f"args.beta={beta}", "args.max_steps=1", "packing.token_budget=16", "data.shuffle=false"]
    hftrain.train([*case("grpo"), *SGD, *settings], train_data=rows)
    (cat,) = tiny.make_tokenizer().encode(" cat")
    assert seen[cat] == 10 * (4 if beta else 3)


def test_a_setting_that_it_lacks_takes_trls_path(case, tmp_path, capsys):
    words = [*case("grpo"), *SGD, "args.max_steps=1"]
    hftrain.train([*words, "args.top_entropy_quantile=0.5"])
    assert "using TRL's: the fast path lacks args.top_entropy_quantile" in capsys.readouterr().err
    hftrain.train([*words, "args.repetition_penalty=1.1", f"output_dir={tmp_path / 'other'}"])
    assert "Sampling   by transformers" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "gpt2", "mistral", "deepseek_v3", "mamba", "lfm2"])
@pytest.mark.parametrize("shared", [0, 20])
def test_copies_of_a_prompt_get_the_logits_of_the_plain_model(family, shared, monkeypatch):
    from hftrain.generation import sampling

    model = families.make_family(family, **({"sliding_window": 200} if family == "gemma2" else {})).eval()
    rng, calls, tokens = random.Random(shared), [], []
    start = [rng.randrange(3, 300) for _ in range(shared)]
    prompts, counts = [start + [rng.randrange(3, 300) for _ in range(size)] for size in (3, 9, 3)], [3, 1, 2]
    monkeypatch.setattr(sampling, "choose", lambda logits, *rest: calls.append(logits) or choose(logits, *rest))
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: tokens.append(given[0].shape)):
        replies = generate(model, prompts, range(3, 14), 40, 3, temperature=1.0, copies=counts)
    assert len({len(reply.ids) for reply in replies}) > 2 and all(rows <= 3 for rows, width in tokens if width > 1)
    found = torch.cat(calls)
    expected = []
    for prompt, reply in zip([p for p, n in zip(prompts, counts, strict=True) for _ in range(n)], replies, strict=True):
        logits = model(input_ids=torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 :].detach()
        expected.append(logits if reply.stopped else logits[:-1])
    assert len(found) == sum(map(len, expected))  # Nothing is computed for a reply that has ended.
    assert torch.cdist(torch.cat(expected).double(), found.double()).amin(1).max() < 2e-3


@pytest.mark.parametrize(
    ("cuts", "chances"),
    [
        (Cuts(), [0, 4, 2, 0, 1, 1]),
        (Cuts(top_k=2), [0, 4, 2, 0, 0, 0]),
        (Cuts(top_p=0.4), [0, 1, 0, 0, 0, 0]),
        (Cuts(min_p=0.4), [0, 4, 2, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_at_their_chances(cuts, chances):
    logits = (torch.tensor([0.0, 4, 2, 0, 1, 1]).log() / 2).repeat(20_000, 1)
    drawn = choose(logits, 0.5, cuts, [torch.Generator().manual_seed(0)] * 20_000).bincount(minlength=6) / 20_000
    expected = torch.tensor(chances) / sum(chances)
    assert drawn.tolist() == pytest.approx(expected.tolist(), abs=0.015) and not drawn[expected == 0].any()
