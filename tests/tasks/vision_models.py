"""Tiny random vision-language models with their processors, and chats about coloured pictures."""

import io
import json

import torch
import transformers
from PIL import Image

from hftrain.devices.patches import accepting_no_video
from tests import tiny
from tests.tasks import pictures

FAMILIES = ("idefics3", "qwen2_vl", "qwen3_vl", "gemma3", "llava")
QUESTIONS = ("what is the one", "red green blue", "yes no", "what of a cat dog bird")
_TEXT = {
    **{"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.1},
    **{"bos_token_id": None, "eos_token_id": 2, "pad_token_id": 0},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.1}
_GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_TEMPLATE = (
    "START{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}PICTURE{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(picture, start="", **named):
    tokenizer = tiny.make_tokenizer(_TEMPLATE.replace("PICTURE", picture).replace("START", start))
    extra = {"extra_special_tokens": named, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, chat_template=tokenizer.chat_template, **extra
    )


def _idefics3():
    """As SmolVLM is: a picture is cut into tiles, whose number follows from its shape."""
    tokenizer = _tokenizer("<image>")
    rows = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *rows], special_tokens=True)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    settings = {"vision_config": _TOWER, "scale_factor": 2, "image_token_id": processor.image_token_id}
    return processor, transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"}, pad_token_id=0, **settings
    )


def _qwen(name, tower, config_name=None, **text):
    """Positions have three axes, and a picture's tokens follow from its size."""
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    named |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **named)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1024})
    with accepting_no_video():
        processor = getattr(transformers, f"{name}Processor")(images, tokenizer, None, tokenizer.chat_template)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    tower |= {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
    text = _TEXT | {"rope_parameters": _GRID} | text
    return processor, getattr(transformers, f"{config_name or name}Config")(
        text_config=text, vision_config=tower, **ids
    )


def _qwen2_vl():
    return _qwen("Qwen2VL", {"embed_dim": 16, "hidden_size": 32})


def _qwen3_vl():
    """Its tower also feeds the language model's second layer."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}
    return _qwen("Qwen3VL", sizes | {"deepstack_visual_indexes": [0]})


def _qwen3_5():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}
    heads = {f"linear_{name}_head_dim": 8 for name in ("key", "value")} | {
        f"linear_num_{name}_heads": 2 for name in ("key", "value")
    }
    kinds = {
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": _GRID | {"partial_rotary_factor": 1.0},
    }
    return _qwen("Qwen3VL", sizes, "Qwen3_5", **heads, **kinds)


def _gemma3():
    """A picture's tokens attend both ways."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<start_of_image>", **named)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    text = _TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, transformers.Gemma3Config(text_config=text, vision_config=_TOWER, mm_tokens_per_image=4, **ids)


def _llava():
    """Its template leaves the BOS token to the processor."""
    tokenizer = _tokenizer("<image>\n", image_token="<image>")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = True
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=tokenizer.chat_template, **options)
    settings = {"image_token_index": tokenizer.image_token_id, "image_seq_length": 16, "vision_feature_layer": -1}
    tower = _TOWER | {"model_type": "clip_vision_model"}
    return processor, transformers.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama"}, vision_config=tower, **settings
    )


def save_model(folder, family="idefics3"):
    processor, config = globals()[f"_{family}"]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for weight in model.parameters():
        if not weight.any():  # Gemma's projector starts at zero, which would hide the picture.
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    settings = {name: value for name, value in processor.to_dict().items() if value is not None}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def rows(count, seed):
    """Two questions about each picture, whose colour is the answer. Every sixth row is text alone."""
    shown = pictures.rows(count, seed)
    return [
        {"prompt": "yes no", "completion": "yes"}
        if at % 6 == 5
        else {"image": shown[at // 2]["image"], "prompt": QUESTIONS[at % 2], "completion": shown[at // 2]["label"]}
        for at in range(count)
    ]


def opened(url):
    return Image.open(io.BytesIO(pictures.data_of(url))).convert("RGB")


def question(row):
    shown = [{"type": "image", "image": opened(row["image"])}] if "image" in row else []
    return [{"role": "user", "content": [*shown, {"type": "text", "text": row["prompt"]}]}]


def served(folder, rows):
    reply = transformers.pipeline("image-text-to-text", str(folder))
    options = {"max_new_tokens": 4, "return_full_text": False, "skip_special_tokens": False}
    texts = [reply(text=question(row), **options)[0]["generated_text"] for row in rows]
    return [text.removesuffix("<|im_end|>").strip() for text in texts]


def plain_loss(model, processor, chats):
    """transformers' own, on each chat alone as its processor gives it, over the tokens of the last answers."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    total, count = 0, 0
    for chat in chats:
        inputs = processor.apply_chat_template(chat, **options)
        start = processor.apply_chat_template(chat[:-1], add_generation_prompt=True, **options)["input_ids"].shape[1]
        labels = inputs["input_ids"].clone()
        labels[:, :start] = labels[:, -1] = -100  # The templates end with a line break, after the stop token.
        trained = int((labels != -100).sum())
        total, count = total + model(**inputs, labels=labels).loss * trained, count + trained
    return total / count
