"""Tiny random models and a small real BPE tokenizer, built without the network."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = "red green blue cat dog bird one two three yes no what is the of a system user assistant".split()  # noqa: SIM905


def make_tokenizer(chat_template=CHATML):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS] * 3, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.chat_template = chat_template
    return tokenizer


def make_model(model_type="llama", auto_class=transformers.AutoModelForCausalLM, **settings):
    defaults = {
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    torch.manual_seed(0)
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **defaults | settings))


def save_model(folder, model_type="llama", chat_template=CHATML, **settings):
    make_model(model_type, **settings).save_pretrained(folder)
    make_tokenizer(chat_template).save_pretrained(folder)
    return folder


def chat_rows(count, seed=0):
    """Chats of mixed length that share a system prompt. The answer repeats the question's first word."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        words = rng.choices(WORDS[:9], k=rng.randint(1, 8))
        turns = {
            "system": "what is the one",
            "user": " ".join(words),
            "assistant": " ".join(words[:1] * rng.randint(1, 3)),
        }
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load_trained(folder, kind="causal_lm"):
    from hftrain.config.schema import ModelConfig
    from hftrain.models.kinds import kind_of
    from hftrain.models.load import load_saved

    return load_saved(folder, kind_of(kind), ModelConfig())
