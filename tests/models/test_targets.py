"""Which layers LoRA gets, against stock PEFT."""

import peft
import pytest
import torch
import transformers

from hftrain.config.schema import ModelConfig, PeftConfig
from hftrain.errors import UserError
from hftrain.models.kinds import CausalLm
from hftrain.models.trainable import ModelPlan, add_adapter
from tests import families

IDS = torch.arange(3, 30)[None]


def adapt(model, **options):
    settings = {"name": "lora", "target_modules": "all-linear"} | options
    torch.manual_seed(0)
    return add_adapter(model, ModelPlan(CausalLm(), ModelConfig(name="org/model"), PeftConfig(**settings)))


def adapter_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon", "ergo", "mixtral", "deepseek_v3", "jamba", "bamba"])
def test_where_peft_works_the_adapter_is_pefts(family):
    model = families.make_family(family)
    torch.manual_seed(0)
    stock = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    ours = adapt(families.make_family(family))
    torch.testing.assert_close(adapter_weights(ours), adapter_weights(stock), atol=0, rtol=0)
    assert ours.peft_config["default"].to_dict() == stock.peft_config["default"].to_dict()


@pytest.mark.parametrize(
    ("family", "left_out"),
    [
        ("llama4_text", "router"),
        ("phimoe", "router"),
        ("deepseek_v4", "o_a_proj"),
        ("mamba", "dt_proj"),
        ("mamba2", "out_proj"),
        ("laguna", "shared_experts.up_proj"),
    ],
)
def test_the_default_leaves_out_what_it_cannot_adapt_and_says_so(family, left_out, tmp_path, capsys):
    model = adapt(families.make_family(family), init_lora_weights=False)
    assert capsys.readouterr().err.count(left_out) == 1
    assert not any(f".{left_out}." in name for name in adapter_weights(model))
    logits = model(input_ids=IDS, use_cache=False).logits
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(families.make_family(family), tmp_path)
    torch.testing.assert_close(loaded(input_ids=IDS, use_cache=False).logits, logits)
    merged = loaded.merge_and_unload()
    torch.testing.assert_close(merged(input_ids=IDS, use_cache=False).logits, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("own", [["q_proj"], r".*\.q_proj"])
def test_the_users_exclusions_are_kept(own):
    names = " ".join(adapter_weights(adapt(families.make_family("llama4_text"), exclude_modules=own)))
    assert "k_proj" in names and "q_proj" not in names and "router" not in names


def test_a_dry_run_without_weights_gets_the_same_layers():
    with torch.device("meta"):
        weightless = adapt(transformers.AutoModelForCausalLM.from_config(families.tiny_config("phimoe")))
    assert adapter_weights(weightless).keys() == adapter_weights(adapt(families.make_family("phimoe"))).keys()


@pytest.mark.parametrize(
    ("family", "targets", "cause", "offered"),
    [
        ("llama4_text", ["q_proj", "router"], "does more than multiply", "q_proj"),
        ("deepseek_v4", r".*o_._proj", "o_a_proj", "o_b_proj"),
        ("mamba", ["in_proj", "out_proj"], "PEFT forbids", "in_proj"),
        ("jamba", ["dt_proj"], "without calling it", "in_proj"),
        ("llama", ["mlp"], "LlamaMLP, which is not a linear layer", "up_proj"),
        ("gpt2", ["q_proj"], "not found", "c_attn"),
    ],
)
def test_a_bad_target_is_refused_with_the_remedy(family, targets, cause, offered):
    with pytest.raises(UserError, match=f"{cause}.*choose among: .*{offered}"):
        adapt(families.make_family(family), target_modules=targets)


def test_the_suggested_setting_adapts_fused_experts(capsys):
    adapt(families.make_family("llama4_text"))
    names = capsys.readouterr().err.partition("peft.target_parameters=[")[2].partition("]")[0].split(",")
    model = adapt(families.make_family("llama4_text"), target_parameters=names)
    assert "fused experts" not in capsys.readouterr().err
    model(input_ids=IDS).logits.square().sum().backward()
    updates = [weight for name, weight in adapter_weights(model).items() if ".experts." in name and "lora_B" in name]
    assert updates and all(weight.grad.any() for weight in updates)
