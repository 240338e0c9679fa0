"""Examples just under, at and just over each length at which a model changes, against a fresh model on each alone."""

import copy

import pytest
import torch

from tests import reference, tiny
from tests.batching.test_exact import gradients, trainer_for

BOUNDARY = 24
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
ORIGINAL = {"original_max_position_embeddings": BOUNDARY}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
KINDS = {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
SCALES = {"short_mscale": 1.0, "long_mscale": 1.5}
LLAMA4 = {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 32}
CASES = {
    "longrope": ("phi3", {"rope_parameters": LONG, **ORIGINAL}),
    "longrope in some layers": (
        "gemma3_text",
        KINDS | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": LONG | ORIGINAL}},
    ),
    "switching scale": (
        "phimoe",
        {
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0} | ORIGINAL | SCALES,
            "num_local_experts": 2,
            "router_jitter_noise": 0.0,
        },
    ),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": BOUNDARY}),
    "dynamic in some layers": (
        "gemma3_text",
        KINDS
        | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": DYNAMIC}}
        | {"max_position_embeddings": BOUNDARY},
    ),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0} | ORIGINAL}),
    "sliding": ("mistral", {"sliding_window": BOUNDARY}),
    "chunked": ("llama4_text", LLAMA4 | {"attention_chunk_size": BOUNDARY}),
    "temperature": ("llama4_text", LLAMA4 | {"floor_scale": BOUNDARY, "attn_scale": 1.0, "no_rope_layers": [1, 0]}),
}


def example(length, token, unsupervised_end=0):
    ids = [*range(3, 17), *range(token, token + length - 14)]
    return {"input_ids": ids, "labels": ids[: length - unsupervised_end] + [-100] * unsupervised_end}


@pytest.mark.parametrize(("enabled", "budget"), [(True, 24), (True, 512), (False, 512)])
@pytest.mark.parametrize("case", CASES)
def test_examples_around_a_boundary_are_exact(case, enabled, budget, tmp_path):
    model_type, settings = copy.deepcopy(CASES[case])
    model = tiny.make_model(model_type, initializer_range=0.2, **settings)
    fresh = copy.deepcopy(model).train()
    trainer = trainer_for(model, tmp_path, {"token_budget": budget, "enabled": enabled})
    assert bool(trainer.forward.kernel) == enabled
    singles = [example(BOUNDARY + more, 100 - 5 * more) for more in (9, 2, 1, 0, -1)]
    singles.append(example(BOUNDARY + 4, 200, unsupervised_end=8))

    alone = []
    for single in singles:
        plain = copy.deepcopy(fresh)
        loss = reference.step_loss(plain, [single])
        loss.backward()
        alone.append({"loss": loss.detach()} | gradients(plain))
    counts = [sum(label != -100 for label in single["labels"][1:]) for single in singles]
    together = {
        name: sum(n * one[name] for n, one in zip(counts, alone, strict=True)) / sum(counts) for name in alone[0]
    }

    for step, expected in [*zip(([single] for single in singles), alone, strict=True), (singles, together)]:
        found = {"loss": trainer.training_step(model, {"examples": step})} | gradients(model)
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)
