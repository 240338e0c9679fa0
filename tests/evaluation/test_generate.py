import random

import peft
import pytest
import torch

from hftrain.generation.sampling import generate
from tests import tiny

# Large random weights, so that the reply depends on every token of the prompt.
SHARP = {"initializer_range": 0.3}
STOPS = set(range(0, 320, 7))
MAMBA = {"state_size": 4, "use_mambapy": False}
MODELS = {
    "llama": ("llama", {}, True),
    "llama-eager": ("llama", {"attn_implementation": "eager"}, True),
    "qwen3": ("qwen3", {"head_dim": 8}, True),
    "gpt2": ("gpt2", {}, True),
    "moe": ("mixtral", {"num_local_experts": 4}, True),
    "soft-capped": ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"}, True),
    "sliding-window": ("mistral", {"sliding_window": 24}, False),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    "alibi": ("bloom", {}, False),
    "recurrent": ("mamba", MAMBA, False),
}


def make_prompts(count, prefix_length, seed=0):
    rng = random.Random(seed)
    prefix = rng.choices(range(3, 320), k=prefix_length)
    return [prefix + rng.choices(range(3, 320), k=rng.randint(1, 9)) for _ in range(count)]


def one_at_a_time(model, prompt, limit):
    """No batch and no cache."""
    ids = []
    while len(ids) < limit:
        with torch.no_grad():
            token = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].argmax().item()
        if token in STOPS:
            return ids, True
        ids.append(token)
    return ids, False


def count_tokens(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("name", MODELS)
def test_replies_equal_plain_greedy_generation(name):
    model_type, settings, shares = MODELS[name]
    model = tiny.make_model(model_type, **SHARP | settings).eval()
    prompts = make_prompts(9, prefix_length=40)
    expected = [one_at_a_time(model, prompt, 6) for prompt in prompts]
    assert len({tuple(ids) for ids, _ in expected}) > 3
    implementation, shapes = model.config._attn_implementation, count_tokens(model)

    replies = generate(model, prompts, STOPS, 6, batch_size=4)

    assert [(reply.ids, reply.stopped) for reply in replies] == expected
    assert (sum(shape.numel() for shape in shapes) < 9 * 40) == shares
    assert model.config._attn_implementation == implementation


def test_each_system_prompt_is_computed_once_and_ended_rows_not_at_all():
    model = tiny.make_model(**SHARP)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    prompts = make_prompts(8, 100, seed=1) + make_prompts(8, 120, seed=2) + make_prompts(3, 0, seed=3)
    random.Random(0).shuffle(prompts)
    prompts += [prompts[0]] * 2
    expected = [one_at_a_time(model, prompt, 8) for prompt in prompts]
    shapes = count_tokens(model)

    replies = generate(model, prompts, STOPS, 8, batch_size=4)

    assert [(reply.ids, reply.stopped) for reply in replies] == expected
    assert {reply.stopped for reply in replies} == {True, False}
    assert [tuple(shape) for shape in shapes if shape[1] > 9] in ([(1, 100), (1, 120)], [(1, 120), (1, 100)])
    needed = sum(len(ids) if stopped else len(ids) - 1 for ids, stopped in expected)
    assert needed <= sum(shape[0] for shape in shapes if shape[1] == 1) <= needed + len(prompts) // 4


def test_a_suffix_longer_than_one_block_of_queries():
    model = tiny.make_model(**SHARP).eval()
    rng = random.Random(0)
    prompts = [prompt + rng.choices(range(3, 320), k=270) for prompt in make_prompts(2, 20)]
    replies = generate(model, prompts, STOPS, 3)
    assert [(reply.ids, reply.stopped) for reply in replies] == [one_at_a_time(model, p, 3) for p in prompts]


def test_replies_end_with_the_context():
    model = tiny.make_model("gpt2", max_position_embeddings=32).eval()
    replies = generate(model, [[5] * 10, [6] * 29, [7] * 32, [8] * 50], set(), 8)
    assert [len(reply.ids) for reply in replies] == [8, 3, 0, 0]
    assert generate(model, [], set(), 8) == []


def test_sampling_follows_its_own_seed_and_leaves_the_global_one():
    model = tiny.make_model().eval()
    before = torch.get_rng_state()
    first, again, other = (generate(model, [[5, 6]] * 3, set(), 5, temperature=1, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert len({tuple(reply.ids) for reply in first}) == 3
    assert torch.equal(before, torch.get_rng_state())
