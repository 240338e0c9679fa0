"""A tiny task for every method, and the parts that the tests name as `_target_`."""

import os
import random
import signal

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import processors

from hftrain.build import build_trainer, plan_job
from hftrain.config.compose import load_config
from tests import tiny

RELEASED = ["sft", "classify", "contraclm", "mlm_u", "dpo", "kto", "reward", "grpo", "rlt"]
METHODS = [*RELEASED, "distill"]
SEEN = {}
"""For a test's rewards to write to. Its own module is imported twice, by pytest and by hftrain."""
COLOURS, ANIMALS = tiny.WORDS[:3], tiny.WORDS[3:6]


def save_bert(folder):
    """Without dropout, so that runs can be compared, and without a pooler, as a masked LM is saved."""
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.save_pretrained(folder)
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "vocab_size": len(tokenizer)}
    tiny.make_model("bert", transformers.AutoModelForMaskedLM, initializer_range=0.1, **settings).save_pretrained(
        folder
    )
    return folder


def rows(method, count, seed=0):
    rng = random.Random(seed)
    made = []
    for number in range(count):
        label, words = [("colour", COLOURS), ("animal", ANIMALS)][number % 2]
        text = " ".join(rng.choices(words, k=rng.randint(2, 7)))
        good, bad = " ".join(["yes"] * rng.randint(1, 3)), " ".join(["no"] * rng.randint(1, 3))
        pair = {"prompt": text, "chosen": good, "rejected": bad}
        made.append(
            {
                "sft": {"prompt": text, "completion": good},
                "distill": {"prompt": text, "completion": good},
                "classify": {"text": text, "label": label},
                "contraclm": {"text": text},
                "mlm_u": {"text": text},
                "dpo": pair,
                "kto": {"prompt": text, "completion": [good, bad][number % 2], "label": number % 2 == 0},
                "reward": pair,
                "grpo": {"prompt": text, "answer": "yes", "topic": label},
                "rlt": {"question": text, "solution": label, "reasoning_trace": f"a {words[0]}"},
            }[method]
        )
    return made


def overrides(method, folder, llama, bert):
    """Four steps of four examples, over more than one epoch."""
    folder.mkdir(exist_ok=True)
    train = tiny.write_jsonl(folder / f"{method}.jsonl", rows(method, 12))
    held_out = tiny.write_jsonl(folder / f"{method}-eval.jsonl", rows(method, 4, seed=1))
    sampling = ["args.num_generations=4", "args.max_completion_length=4", "args.beta=0.04"]
    own = {
        "contraclm": ["trainer.views=hidden_dropout"],
        "grpo": [*sampling, "trainer.rewards.words._target_=tests.methods.cases.letters"],
        "rlt": [*sampling, f"trainer.student={llama}"],
        "distill": [f"trainer.teacher={llama}", "trainer.label_weight=0.5"],
    }
    return [
        f"method={method}",
        f"model.name={bert if method in ('classify', 'mlm_u') else llama}",
        *(f"data.train={train}", f"data.eval={held_out}", f"output_dir={folder / 'run'}"),
        *("train_batch_size=4", "args.max_steps=4", "args.learning_rate=1e-2", "args.logging_steps=1"),
        *own.get(method, []),
    ]


def trainer_for(words, weights_from=None):
    return build_trainer(plan_job(load_config(words)), weights_from)


def weights(folder):
    (path,) = [*folder.glob("model.safetensors"), *folder.glob("adapter_model.safetensors")]
    return load_file(path)


def token_log_probabilities(model, ids, temperature=1.0):
    """Of each token after the first, with plain transformers."""
    logits = model(input_ids=torch.tensor([ids])).logits[0, :-1] / temperature
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def letters(completions):
    """A reward that a random model sometimes earns."""
    return [sum(character.isascii() and character.isalpha() for character in text) / 4 for text in completions]


class SignalAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if (
            state.global_step + 1 == self.step
            and not args.resume_from_checkpoint
            and args.output_dir.endswith("broken")
        ):
            os.kill(os.getpid(), signal.SIGUSR1)


def signal_at(step):
    """Stops a run whose folder is named "broken"."""
    return ["callbacks.signal._target_=tests.methods.cases.SignalAt", f"callbacks.signal.step={step}"]


def note_result(result):
    (result.output_dir / "hook.txt").write_text(result.model_dir.name)
