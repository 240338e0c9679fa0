"""Things that the tests name as `_target_`, and references that use nothing of hftrain's."""

import json
import random
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers

script = []


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            Path(args.output_dir, "STOP").touch()


class DrawsNumbers(transformers.TrainerCallback):
    """Makes the weights depend on Python's and NumPy's generators too."""

    def on_step_begin(self, args, state, control, model=None, **kwargs):
        next(model.parameters()).data += 1e-3 * (random.random() + np.random.rand())


def noisy(reply, reference):
    return random.random() + np.random.rand() + torch.rand(()).item()


def scripted(reply, reference):
    return script.pop(0)


def checksum(reply, reference):
    """Changes with the reply, and with the reference that it is paired with."""
    return zlib.crc32((reply + reference).encode()) % 10_000


def turns(reply, reference, prompt, row, scale):
    return scale * len(prompt) if len(row["messages"][1]["content"]) > 10 else None


def words(reply, reference):
    return "many"


def read_chats(path):
    return [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]


def load(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval(), tokenizer


def plain_reply(model, tokenizer, messages, limit):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode(ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids).strip()


def plain_loss(model, tokenizer, chat):
    """The answer's summed loss, and its number of tokens."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer(chat[-1]["content"] + tokenizer.eos_token)["input_ids"]
    with torch.no_grad():
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    return loss.item() * len(answer), len(answer)


def plain_eval_loss(model, tokenizer, chats):
    losses, counts = zip(*(plain_loss(model, tokenizer, chat) for chat in chats), strict=True)
    return sum(losses) / sum(counts)
