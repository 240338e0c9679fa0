"""transformers saves some weights under other names or in other shapes than the model has. A resume finds them all."""

import pytest
import safetensors.torch
import torch
import transformers

from hftrain.runs.saved_names import resume_with_saved_names
from tests import tiny
from tests.methods import cases
from tests.methods.conftest import broken_and_whole  # noqa: F401

EXPERTS = {"num_local_experts": 2, "num_experts": 2, "moe_intermediate_size": 16, "num_experts_per_tok": 2}


def with_old_names(folder):
    """As google-bert's checkpoints are."""
    path = cases.save_bert(folder) / "model.safetensors"
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): weight
        for name, weight in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(renamed, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox", "bert"])
@pytest.mark.slow_after(1)
def test_full_tuning_resumes_exactly(family, tmp_path, broken_and_whole):  # noqa: F811
    is_bert, folder = family == "bert", tmp_path / "model"
    model = with_old_names(folder) if is_bert else tiny.save_model(folder, family, **EXPERTS)
    words = cases.overrides("classify" if is_bert else "sft", tmp_path, model, model)
    resumed, whole = broken_and_whole(words)
    torch.testing.assert_close(cases.weights(resumed.model_dir), cases.weights(whole.model_dir), rtol=0, atol=0)


def test_a_part_that_a_trainer_added_is_resumed_too(tmp_path):
    trained, fresh = (tiny.make_model("mixtral", **EXPERTS) for _ in range(2))
    trained.value_head, fresh.value_head = torch.nn.Linear(32, 1), torch.nn.Linear(32, 1)
    trained.save_pretrained(tmp_path)
    trainer = transformers.Trainer(fresh, transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[]))
    resume_with_saved_names(trainer)
    trainer._load_from_checkpoint(str(tmp_path))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_trainer_alone_still_loses_them(tmp_path):
    """When this fails, `runs/saved_names.py` is no longer needed."""
    trained = tiny.make_model("mixtral", **EXPERTS)
    experts = trained.model.layers[0].mlp.experts.down_proj
    experts.data += 1
    trained.save_pretrained(tmp_path)
    fresh = tiny.make_model("mixtral", **EXPERTS)
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[])
    transformers.Trainer(fresh, arguments)._load_from_checkpoint(str(tmp_path))
    assert not fresh.model.layers[0].mlp.experts.down_proj.equal(experts)
