"""One family of each kind, through scripts/model_families.py, and the models that are refused."""

import pytest
import transformers

import hftrain
from scripts import model_families
from tests import families, tiny


@pytest.mark.parametrize(
    ("family", "status"),
    [
        ("llama4_text", "packed"),
        ("gemma4_unified", "packed"),  # Its mask function reads the row's tokens.
        ("mllama", "packed"),  # AutoModelForCausalLM does not know the config that it saves.
        ("youtu", "packed"),  # It zeroes its padding token's embedding when it is loaded.
        ("mamba", "padded"),
        ("zamba2", "padded"),  # Its layers share weights, but not adapters.
        ("cpmant", "refused"),  # It sees later tokens.
        ("emu3", "refused"),  # transformers loads none of its weights.
    ],
)
@pytest.mark.slow_after(1)
def test_a_family_trains_as_its_plain_model_or_is_refused(family, status, tmp_path):
    assert model_families.try_family(family, tmp_path).status == status


def test_a_wrong_loss_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("hftrain.packed.attention.Window", lambda size, allows: None)
    with pytest.raises(AssertionError, match="the loss is"):
        model_families.try_family("mistral", tmp_path)


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("whisper", "no audio"),
        ("musicgen", "no audio"),
        ("trocr", "images"),
        ("git", "images"),
        ("marian", "without the encoder"),
        ("t5", "without the encoder"),
        ("vit", "is a vit model"),
        ("wav2vec2", "is a wav2vec2 model"),
    ],
)
def test_what_is_no_language_model_is_refused_by_its_config_alone(family, cause, basic, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(hftrain.UserError, match=f"needs a causal language model.*{cause}"):
        hftrain.train([*basic, f"model.name={tmp_path / 'model'}"])


@pytest.mark.parametrize("packing", ["true", "false"])
def test_attention_that_looks_ahead_is_refused(packing, basic, tmp_path):
    model = families.save_family(tmp_path / "model", "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(hftrain.UserError, match="depend on later tokens"):
        hftrain.train([*basic, f"model.name={model}", f"packing.enabled={packing}"])


def test_weights_that_the_files_lack_are_named(basic, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model")
    hftrain.train([*basic, f"model.name={model}", "model.config.num_hidden_layers=3", "args.max_steps=1"])
    assert "lacks 9 weights, such as model.layers.2." in capsys.readouterr().err
