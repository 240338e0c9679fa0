"""Show some of the quickstart model's replies before and after training, with plain transformers and PEFT."""

import json
from pathlib import Path

import torch
import transformers
from peft import AutoPeftModelForCausalLM

FINAL = "runs/quickstart/final"
SYSTEM = {"role": "system", "content": "Route the message to a team."}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(FINAL)
model = AutoPeftModelForCausalLM.from_pretrained(FINAL, dtype=torch.float32)


def reply(message: str) -> str:
    chat = [SYSTEM, {"role": "user", "content": message}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=20, do_sample=False)
    return " ".join(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).split())


for line in Path("examples/quickstart/test.jsonl").read_text().splitlines()[:3]:
    message = json.loads(line)["prompt"]
    with model.disable_adapter():
        before = reply(message)
    print(f"{message}\n  before: {before}\n  after:  {reply(message)}")
