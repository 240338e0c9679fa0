"""What `embed` keeps of a base model, and what sentence-transformers then loads."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import hftrain
from hftrain.build import plan_job
from hftrain.cli.main import main
from hftrain.config.compose import load_config
from hftrain.errors import UserError
from hftrain.sizing import SizedJob
from tests import tiny
from tests.methods import cases
from tests.tasks.search_models import edit_json, save_embedder, search_rows, texts, words_for

TEXTS = [*texts(4, 0), "The RED Cat <|im_end|> ", "dog " * 40]
SHORT = ["args.max_steps=2", "args.learning_rate=1e-2"]


def ours(model):
    rows = [{column: text} for column in ("query", "passage", "text") for text in TEXTS]
    return np.array([row["prediction"] for row in hftrain.predict(model, rows)])


def theirs(folder):
    model = SentenceTransformer(str(folder))
    return np.concatenate([encode(TEXTS) for encode in (model.encode_query, model.encode_document, model.encode)])


def train(model, folder, *more):
    return hftrain.train(words_for("embed", model, search_rows(8, 0), folder, *SHORT, *more)).model_dir


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": ("cls", "max", "mean_sqrt_len_tokens"), "dense": (), "normalize": False, "truncate_dim": 70},
        {"pooling": ("lasttoken", "weightedmean", "mean", "cls"), "include_prompt": False, "dense": (20, 12)},
        {"default_prompt_name": "other", "lower_case": True},
    ],
)
@pytest.mark.slow_after(1)
def test_every_setting_of_the_base_is_used_and_written_back(options, tmp_path):
    base = save_embedder(tmp_path, **{key: value for key, value in options.items() if key != "lower_case"})
    edit_json(base / "sentence_bert_config.json", do_lower_case=options.get("lower_case", False))
    expected = theirs(base)
    np.testing.assert_allclose(ours(base), expected, atol=1e-5)
    final = train(base, tmp_path, "args.learning_rate=1e-12")
    np.testing.assert_allclose(theirs(final), expected, atol=1e-5)
    np.testing.assert_allclose(ours(final), expected, atol=1e-5)


@pytest.mark.parametrize("peft", ["none", "lora"])
@pytest.mark.slow_after(1)
def test_dense_layers_are_trained_and_training_goes_on_from_a_run_or_a_checkpoint(peft, tmp_path):
    base = save_embedder(tmp_path)
    before = load_file(base / "2_Dense/model.safetensors")
    torch.save(before, base / "2_Dense/pytorch_model.bin")  # As older models have them.
    (base / "2_Dense/model.safetensors").unlink()
    final = train(base, tmp_path, f"peft={peft}", "trainer.query_prompt=one", "data.max_length=12")
    after = load_file(final / "2_Dense/model.safetensors")
    assert all(1e-3 < (after[key] - before[key]).abs().max() < 0.03 for key in before)
    assert not any("sentence" in key for key in cases.weights(final))
    served = SentenceTransformer(str(final))
    assert (served.prompts["query"], served.max_seq_length) == ("one", 12)

    expected = theirs(final)
    for at, start in enumerate([final.parent, final.parent / "checkpoint-2"]):
        again = train(start, tmp_path, f"output_dir={tmp_path / str(at)}", "args.learning_rate=1e-12", "peft=lora")
        np.testing.assert_allclose(theirs(again), expected, atol=1e-5)
    main(["export", str(final.parent), str(tmp_path / "half"), "--dtype", "bfloat16"])
    np.testing.assert_allclose(theirs(tmp_path / "half"), expected, atol=0.05)


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "mean_tokens"), ("llama", "lasttoken"), ("t5", "mean_tokens")]
)
@pytest.mark.slow_after(1)
def test_a_plain_model_gets_the_stated_default(family, pooling, tmp_path):
    base = tmp_path / "base"
    if family == "t5":
        tiny.save_model(base, "t5", None, auto_class=transformers.AutoModelForSeq2SeqLM, d_kv=8, d_ff=64)
    else:
        cases.save_bert(base) if family == "bert" else tiny.save_model(base)
    final = train(base, tmp_path, "trainer.text_prompt=one", "trainer.passage_prompt=two")
    assert json.loads((final / "1_Pooling/config.json").read_text())[f"pooling_mode_{pooling}"]
    found = theirs(final)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(ours(final), found, atol=1e-5)


def test_the_average_is_exported_with_its_dense_layers(tmp_path):
    ema = ["callbacks.ema._target_=hftrain.models.ema.Ema", "peft=lora"]
    final = train(save_embedder(tmp_path), tmp_path, *ema)
    np.testing.assert_allclose(ours(final.parent / "checkpoint-2"), theirs(final), atol=1e-5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", ".Dense", ".LayerNorm", "the modules Transformer, Pooling, LayerNorm, Normalize"),
        ("modules.json", ".Transformer", ".Router", "the modules Router"),
        ("modules.json", '"sentence_transformers.', '"custom.', "the module custom"),
        ("modules.json", "2_Dense", "../2_Dense", "the module sentence_transformers"),
        ("1_Pooling/config.json", '"mean"', '"median"', "the pooling"),
        ("2_Dense/config.json", "torch.nn.modules.activation.Tanh", "os.abort", "a dense layer with os.abort"),
        ("2_Dense/config.json", '"bias"', '"use_residual": true, "bias"', "a dense layer with a residual"),
        ("2_Dense/config.json", "sentence_embedding", "token_embeddings", "a module 2_Dense that works on token"),
        ("sentence_bert_config.json", '"text"', '"message"', "a chat template"),
        ("sentence_bert_config.json", "{", '{"query_length": 8,', "the setting query_length"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_before_the_weights_load(file, old, new, message, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    (copy / file).write_text((copy / file).read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=f"has {message}.*cannot reproduce"):
        train(copy, tmp_path)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["trainer.matryoshka_dims=[25]"], "has 25, but the vectors have 24 dimensions"),
        (["trainer.matryoshka_dims=[0]"], "trainer.matryoshka_dims"),
        (["peft=lora", "model.new_tokens=[new]"], "cannot load an adapter that adds tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused(more, message, model, tmp_path):
    with pytest.raises(UserError, match=message):
        train(model, tmp_path, *more)


def test_a_model_that_does_not_fit_is_refused(tmp_path):
    transformers.BartConfig().save_pretrained(tmp_path / "bart")
    with pytest.raises(UserError, match=r"\(bart\) is an encoder-decoder model.*It suits method="):
        train(tmp_path / "bart", tmp_path)


def test_many_negatives_are_not_sized_as_one_long_text(model, tmp_path):
    rows = [{"query": "a", "positive": "b", "negatives": texts(50, 0)}]
    assert SizedJob.of(plan_job(load_config(words_for("embed", model, rows, tmp_path)))).work.longest == 24


def test_a_later_push_leaves_no_module_of_the_earlier_one(model, tmp_path, hub):
    train(model, tmp_path, "hub.repo=model")
    files = hub.repos["me/model"].files
    assert "2_Dense/model.safetensors" in files
    card = ModelCard(files["README.md"].decode()).data
    assert (card.library_name, card.pipeline_tag) == ("sentence-transformers", "sentence-similarity")
    files["onnx/config.json"] = b"{}"
    train(model.parent / "plain", tmp_path, "hub.repo=model", f"output_dir={tmp_path / 'plain'}")
    assert {name for name in hub.repos["me/model"].files if "/" in name} == {
        "1_Pooling/config.json",
        "onnx/config.json",
    }


def test_a_damaged_dense_layer_is_noticed(model, tmp_path):
    file = train(model, tmp_path) / "2_Dense/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(UserError, match=r"2_Dense/model\.safetensors does not match its checksum"):
        ours(tmp_path / "run")


def test_gguf_is_refused_for_a_model_with_dense_layers(model, tmp_path, capsys):
    (tmp_path / "convert_hf_to_gguf.py").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(model), str(tmp_path / "model.gguf"), "--llama-cpp", str(tmp_path)])
    assert "would lack the dense layers" in capsys.readouterr().err


def test_an_adapter_of_another_task_is_refused(model, tmp_path):
    adapter = shutil.copytree(model.parent / "plain", tmp_path / "adapter")
    settings = {"base_model_name_or_path": str(model), "task_type": "SEQ_CLS"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="is an adapter for SEQ_CLS"):
        train(adapter, tmp_path)


@pytest.mark.parametrize(
    ("auto_class", "method"), [(transformers.AutoModelForMaskedLM, "embed"), (transformers.AutoModel, "rerank")]
)
def test_an_adapter_whose_layers_the_model_lacks_is_not_left_out(auto_class, method, model, tmp_path):
    base = auto_class.from_pretrained(model.parent / "plain")
    adapter = tmp_path / "adapter"
    get_peft_model(base, LoraConfig(target_modules=["query"])).save_pretrained(adapter)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(adapter)
    with pytest.raises(UserError, match=r"has none of its layers.*hftrain export"):
        hftrain.train(words_for(method, adapter, search_rows(8, 0), tmp_path, *SHORT))


def test_a_classifier_refuses_an_embedders_adapter(model, tmp_path):
    base = transformers.AutoModel.from_pretrained(model.parent / "plain")
    get_peft_model(base, LoraConfig(target_modules=["query"])).save_pretrained(adapter := tmp_path / "adapter")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(adapter)
    with pytest.raises(UserError, match="has none of its layers"):
        hftrain.train(words_for("classify", adapter, cases.rows("classify", 8), tmp_path, *SHORT))


def test_queries_and_passages_are_embedded_apart_under_the_runs_column_names(model, tmp_path):
    rows = [{"q": row["query"], "text": row["positive"]} for row in search_rows(8, 0)]
    columns = ["data.columns.query=q", "data.columns.positive=text"]
    result = hftrain.train(words_for("embed", model, rows, tmp_path, *SHORT, *columns))
    served = SentenceTransformer(str(result.model_dir))
    for column, words, encode in [
        ("q", [], served.encode_query),
        ("text", [], served.encode_document),
        ("body", ["data.columns.positive=body"], served.encode_document),
    ]:
        (row,) = hftrain.predict(result.output_dir, [{column: "red cat"}], words)
        assert row["prediction"] == pytest.approx(encode("red cat").tolist(), abs=1e-5)
