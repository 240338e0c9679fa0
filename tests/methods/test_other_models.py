"""TRL's methods on models whose head or backbone is not where TRL looks for it."""

import math

import pytest
import torch
import transformers

import hftrain
from hftrain.runs.folder import read_metrics
from tests import families
from tests.methods.cases import token_log_probabilities, trainer_for


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
@pytest.mark.parametrize(
    ("family", "words"),
    [("llama4_text", ["peft=lora"]), ("llama4_text", []), ("llama", ["peft=lora", "model.new_tokens=[zzz]"])],
)
@pytest.mark.slow_after(1)
def test_they_train_on_the_models_own_probabilities(case, tmp_path, method, family, words):
    words = [*case(method), f"model.name={families.save_family(tmp_path / family, family)}", *words, "args.max_steps=1"]
    model, ids = trainer_for(words).model.eval(), [5, 6, 7, 319, 9]
    with torch.no_grad():
        fused = model(input_ids=torch.tensor([ids]), labels=torch.tensor([ids]), fused_lm_head=True).log_probs[0]
        torch.testing.assert_close(fused, token_log_probabilities(model, ids), atol=1e-4, rtol=1e-4)
    assert hftrain.train(words).model_dir.is_dir()


def test_dpo_goes_on_from_an_adapter_with_added_tokens(case, tmp_path):
    sft = hftrain.train([*case("sft"), "peft=lora", "model.new_tokens=[zzz]", f"output_dir={tmp_path / 'sft'}"])
    result = hftrain.train([*case("dpo"), "peft=lora", f"model.name={sft.model_dir}"])
    first = next(row for row in read_metrics(result.output_dir) if "loss" in row)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4), "the reference is the adapter itself"


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_a_table_of_experts_grows_with_the_vocabulary(case, tmp_path, peft):
    model = families.save_family(tmp_path / "model", "deepseek_v4")
    words = [*case("sft"), f"model.name={model}", f"peft={peft}", "model.new_tokens=[zzz]", "data.system=zzz"]
    final = transformers.AutoModelForCausalLM.from_pretrained(hftrain.train([*words, "args.max_steps=1"]).model_dir)
    assert final(input_ids=torch.tensor([[5, 320]])).logits.shape[-1] == 321
