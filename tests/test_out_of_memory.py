"""Running out of memory ends in an exact recovery or in a remedy. The errors are injected, but for the CPU's own."""

import pytest
import torch
import transformers

import hftrain
from hftrain import build, run
from hftrain.errors import HftrainError
from hftrain.out_of_memory import is_out_of_memory
from tests import reference, tiny
from tests.methods import cases

CUDA = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79 GiB")
MPS = RuntimeError(
    "MPS backend out of memory (MPS allocated: 17.9 GiB, max allowed: 18.1 GiB). Tried to allocate 1 GiB"
)


def exhaust_the_cpu(*args, **kwargs):
    torch.empty(2**60, dtype=torch.uint8)


class ScarceMemory(transformers.TrainerCallback):
    """From step 2 on, the given place fails."""

    def __init__(self, place):
        self.place = place

    def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
        if state.global_step == 1 and self.place == "optimizer":
            optimizer.step = exhaust_the_cpu
        elif state.global_step == 1:
            layer = model.get_input_embeddings()
            layer.register_forward_pre_hook(lambda *_: exhaust_the_cpu() if self.fails(model) else None)

    def fails(self, model):
        return model.training == (self.place == "pass")


def limit(trainer, fits):
    """A pass fails unless `fits` its number of tokens."""

    def check(module, inputs):
        if not fits(inputs[0].numel()):
            raise type(MPS)(*MPS.args)

    trainer.model.get_input_embeddings().register_forward_pre_hook(check)


def test_each_devices_error_is_known():
    with pytest.raises(RuntimeError) as cpu:
        exhaust_the_cpu()
    cublas = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    onednn = RuntimeError("could not create a primitive")
    assert all(map(is_out_of_memory, [CUDA, MPS, cpu.value, cublas, onednn, MemoryError()]))
    assert not is_out_of_memory(RuntimeError("could not create a primitive descriptor for the matmul primitive"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize(
    ("method", "place"), [("sft", "pass"), ("sft", "optimizer"), ("sft", "evaluation"), ("dpo", "pass")]
)
@pytest.mark.slow_after(1)
def test_what_cannot_be_recovered_names_a_remedy_and_keeps_the_checkpoint(method, place, tiny_llama, tmp_path, capsys):
    words = [*cases.overrides(method, tmp_path, tiny_llama, None), "args.save_steps=1", "save_final_model=false"]
    scarce = ["callbacks.a._target_=tests.test_out_of_memory.ScarceMemory", f"callbacks.a.place={place}"]
    with pytest.raises(HftrainError, match=r"Out of memory\..*args\.activation_checkpointing=true") as caught:
        hftrain.train([*words, *scarce])
    assert caught.value.exit_code == (2 if (method, place) == ("sft", "pass") else 1), "Slurm retries only a 1"
    hftrain.train([*words, "args.activation_checkpointing=true"])
    assert "Resuming from" in capsys.readouterr().err


@pytest.mark.parametrize(("owner", "name"), [(build, "build_model"), (run, "export_model")])
def test_loading_and_exporting_name_a_remedy(owner, name, basic, monkeypatch):
    monkeypatch.setattr(owner, name, exhaust_the_cpu)
    with pytest.raises(HftrainError, match=r"Out of memory\..*(peft=lora|save_final_model=false)"):
        hftrain.train([*basic, "args.max_steps=1"])


def test_a_saved_models_commands_name_a_remedy(tiny_llama, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", exhaust_the_cpu)
    with pytest.raises(HftrainError, match=r"Out of memory\..*model\.dtype=bfloat16"):
        hftrain.predict(tiny_llama, [{"prompt": "red"}])


def test_one_long_example_turns_checkpointing_on_and_the_step_is_exact(basic):
    trainer = cases.trainer_for([*basic, "packing.token_budget=1024"])
    model = trainer.model.train()
    examples = [{"input_ids": ids, "labels": ids} for ids in ([*range(3, 303)], [*range(9, 40)])]
    expected = reference.step_loss(model, examples)
    gradients = torch.autograd.grad(expected, [*model.parameters()])
    trainer.prepare()
    limit(trainer, lambda tokens: tokens < 200 or model.is_activation_checkpointing)
    torch.testing.assert_close(trainer.training_step(model, {"examples": examples}), expected.detach())
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(gradients))
    assert trainer.limits.tokens == 256, "a budget below the example's length would not help"


def test_checkpointing_that_the_user_turned_off_stays_off(basic):
    trainer = cases.trainer_for([*basic, "args.activation_checkpointing=false"])
    trainer.prepare()
    limit(trainer, lambda tokens: trainer.model.is_activation_checkpointing)
    with pytest.raises(MemoryError, match="out of memory"):
        trainer.training_step(trainer.model, {"examples": reference.random_examples(1)})


@pytest.mark.parametrize("method", ["sft", "classify"])
def test_an_evaluation_is_repeated_with_the_same_scores(method, tiny_llama, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "many.jsonl", cases.rows(method, 150, seed=2))
    words = cases.overrides(method, tmp_path, tiny_llama, cases.save_bert(tmp_path / "bert"))
    trainer = cases.trainer_for([*words, f"data.eval={held_out}", "packing.token_budget=256"])
    expected, passes = trainer.evaluate(), []
    limit(trainer, lambda tokens: passes.append(tokens) or len(passes) != 2)
    found = trainer.evaluate()
    assert trainer.limits.tokens == 128
    assert found | {"eval_runtime": 0} == pytest.approx(expected | {"eval_runtime": 0})


def test_the_devices_cache_is_emptied_before_the_hooks(basic, monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr(run, "release_cached_memory", lambda: seen.append((tmp_path / "run/hook.txt").exists()))
    hftrain.train([*basic, "args.max_steps=1", "hooks.a._target_=tests.methods.cases.note_result"])
    assert seen and not any(seen) and (tmp_path / "run/hook.txt").exists()
