import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hftrain
from hftrain.cli.main import main
from tests import tiny
from tests.publish.cards import use

IDS = torch.tensor([[1, 40, 41, 300, 2]])


def export(*arguments):
    main(["export", *map(str, arguments)])


def logits(model):
    return model.eval()(input_ids=IDS).logits


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def refusal(capsys, *arguments, code=2):
    with pytest.raises(SystemExit) as stop:
        export(*arguments)
    assert stop.value.code == code
    return capsys.readouterr().err


@pytest.mark.parametrize(("part", "step"), [("", 4), ("final", 4), ("checkpoint-2", 2)])
def test_a_merged_model_computes_what_the_adapter_does(lora_run, tiny_llama, tmp_path, part, step):
    export(lora_run / part, tmp_path / "out")
    expected = logits(peft.PeftModel.from_pretrained(load(tiny_llama), lora_run / f"checkpoint-{step}"))
    assert not torch.allclose(expected, logits(load(tiny_llama)), atol=1e-2)
    used = use(tmp_path / "out")
    torch.testing.assert_close(logits(used["model"]), expected)
    assert used["tokenizer"].chat_template == tiny.CHATML
    assert used["model"].generation_config.eos_token_id in (2, [2])
    assert f"| Steps | {step} |" in (tmp_path / "out" / "README.md").read_text()
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    for path in (tmp_path / "out").iterdir():
        assert "adapter" not in path.name and str(tmp_path.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [2, 40]},
        {"use_dora": True},
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_adapters_from_elsewhere_merge_into_tied_embeddings(tmp_path, options):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True)
    model = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), atol=1e-4, rtol=0)


def test_a_merge_that_changes_the_logits_writes_nothing(lora_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(peft.LoraModel, "merge_and_unload", lambda self: self.unload())
    assert "differ from the source's" in refusal(capsys, lora_run, tmp_path / "out", code=1)
    assert [path.name for path in tmp_path.iterdir()] == ["lora"]


def test_dtype_and_adapter_options(full_run, lora_run, tmp_path):
    export(full_run, tmp_path / "half", "--dtype", "bfloat16")
    trained = load_file(full_run / "final" / "model.safetensors")
    for name, value in load_file(tmp_path / "half" / "model.safetensors").items():
        assert value.dtype == torch.bfloat16 and value.equal(trained[name].bfloat16())
    export(lora_run / "checkpoint-2", tmp_path / "adapter", "--adapter")
    assert isinstance(use(tmp_path / "adapter")["model"], peft.PeftModel)


def test_an_unfinished_run_gives_its_newest_whole_checkpoint(full_run, tmp_path, capsys):
    shutil.rmtree(full_run / "final")
    (full_run / "run.json").write_text('{"format_version": 1, "status": "interrupted"}')
    (full_run / "checkpoint-4" / "model.safetensors").write_bytes(b"cut")
    export(full_run, tmp_path / "out")
    assert "newest checkpoint, checkpoint-2" in capsys.readouterr().err
    assert logits(load(tmp_path / "out")).equal(logits(load(full_run / "checkpoint-2")))
    assert "is broken" in refusal(capsys, full_run / "checkpoint-4", tmp_path / "other")


def test_bad_input_is_explained(full_run, tmp_path, capsys):
    assert "already exists" in refusal(capsys, full_run, full_run / "final")
    assert "is not a folder" in refusal(capsys, tmp_path / "typo", tmp_path / "out")
    assert "holds no weights" in refusal(capsys, tmp_path, tmp_path / "out")
    assert "Cannot write" in refusal(capsys, full_run, full_run / "run.json" / "out")
    assert "git clone" in refusal(capsys, full_run, tmp_path / "a.gguf", "--llama-cpp", tmp_path)
    assert ".gguf" in refusal(capsys, full_run, tmp_path / "out", "--dtype", "q8_0")


def test_gguf_hands_the_merged_model_to_the_converter(lora_run, tmp_path, capsys):
    converter = tmp_path / "llama.cpp" / "convert_hf_to_gguf.py"
    converter.parent.mkdir()
    converter.write_text("import sys; open(sys.argv[3], 'w').write('half'); sys.exit('Model X is not supported')")
    arguments = [lora_run, tmp_path / "out" / "a.gguf", "--llama-cpp", converter.parent, "--dtype", "q8_0"]
    assert "Model X is not supported" in refusal(capsys, *arguments, code=1)
    assert not list((tmp_path / "out").iterdir())

    converter.write_text("import os, sys; print(sys.argv[5], *os.listdir(sys.argv[1]), file=open(sys.argv[3], 'w'))")
    export(*arguments)
    [written] = (tmp_path / "out").iterdir()
    assert {"q8_0", "model.safetensors", "chat_template.jinja"} <= set(written.read_text().split())


@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.slow_after(1)
def test_gemmas_converter_gets_the_original_tokenizer_model_and_the_added_tokens(adapter, basic, tmp_path, capsys):
    base = tiny.save_model(tmp_path / "gemma", "gemma3_text", head_dim=8)
    (base / "tokenizer.model").write_bytes(b"pieces")
    settings = [*basic, f"peft={adapter}", "args.max_steps=1", "model.new_tokens=['<tool>']"]
    hftrain.train([*settings, f"model.name={base}"])
    hftrain.train([*settings, f"model.name={tmp_path / 'run'}", f"output_dir={tmp_path / 'second'}"])
    converter = tmp_path / "convert_hf_to_gguf.py"
    converter.write_text(
        "import shutil, sys; shutil.copytree(sys.argv[1], sys.argv[0] + '.in'); open(sys.argv[3], 'w')"
    )
    export(tmp_path / "second", tmp_path / "a.gguf", "--llama-cpp", converter)
    given = tmp_path / "convert_hf_to_gguf.py.in"
    assert (given / "tokenizer.model").read_bytes() == b"pieces"
    added = json.loads((given / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    tool = transformers.AutoTokenizer.from_pretrained(given).convert_tokens_to_ids("<tool>")
    assert added[str(tool)]["content"] == "<tool>" and (added["2"]["content"], added["2"]["special"]) == (
        "<|im_end|>",
        True,
    )

    (base / "tokenizer.model").unlink()
    assert "needs Gemma's tokenizer.model" in refusal(
        capsys, tmp_path / "second", tmp_path / "b.gguf", "--llama-cpp", converter
    )
