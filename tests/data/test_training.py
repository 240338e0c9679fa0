"""The data features that only a real run proves."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import hftrain
from tests import tiny


def test_a_new_stop_token_is_learnt_under_lora_and_the_reloaded_model_stops(basic, tmp_path):
    (template := tmp_path / "new.jinja").write_text(tiny.CHATML.replace("im_end", "done"))
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": word, "completion": "<yes>"} for word in tiny.WORDS])
    settings = ["peft=lora", "args.max_steps=40", "args.learning_rate=2e-2", f"model.chat_template={template}"]
    final = hftrain.train([*basic, f"data.train={data}", "model.new_tokens=['<yes>']", *settings]).model_dir

    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(final)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "red"}], add_generation_prompt=True, return_tensors="pt"
    )
    generation = transformers.GenerationConfig.from_pretrained(final, max_new_tokens=10)
    reply = model.generate(**prompt, generation_config=generation)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "<yes><|done|>"


def test_each_source_has_its_own_eval_loss(basic, chats, tmp_path):
    (notes := tmp_path / "notes.csv").write_text("\n".join(["text", *tiny.WORDS]))
    sources = f"[{{path:{chats},weight:3}},{{path:{notes},weight:1}}]"
    metrics = hftrain.train(
        [*basic, f"data.train={sources}", "data.eval_fraction=0.2", "save_final_model=false"]
    ).metrics
    assert metrics["eval_chats_loss"] != metrics["eval_notes_loss"]


class StopAtStep3(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3 and args.resume_from_checkpoint is None and args.output_dir.endswith("stopped"):
            raise RuntimeError("The machine went away.")


def test_a_streamed_run_resumes_to_the_same_weights(basic, tmp_path):
    streamed = [*basic, "data.streaming=true", "data.shuffle_buffer=5", "args.max_steps=8", "args.save_steps=2"]
    streamed.append(f"callbacks.stop._target_={__name__}.StopAtStep3")
    whole = hftrain.train(streamed).model_dir
    with pytest.raises(RuntimeError, match="went away"):
        hftrain.train([*streamed, f"output_dir={tmp_path / 'stopped'}"])
    resumed = hftrain.train([*streamed, f"output_dir={tmp_path / 'stopped'}"])
    assert [start["step"] for start in json.loads((resumed.output_dir / "run.json").read_text())["starts"]] == [0, 2]
    weights = [safetensors.torch.load_file(folder / "model.safetensors") for folder in (whole, resumed.model_dir)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
