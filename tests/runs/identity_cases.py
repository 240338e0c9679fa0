"""Commands whose folder names and data fingerprints are pinned. They run in a folder that `lay_out` fills."""

import shutil
from pathlib import Path

from tests import tiny
from tests.methods.cases import RELEASED, rows

MODEL = Path(__file__).parent / "format_1" / "model"
_OWN = {
    "grpo": ["trainer.rewards.words._target_=tests.methods.cases.letters", "args.max_completion_length=4"],
    "rlt": ["trainer.student=model", "args.max_completion_length=4", "data.max_length=500"],
}
_SFT = ["model.name=model", "data.train=sft.jsonl"]
_LIST = "data.train=[sft.jsonl,{path:chats.jsonl,weight:2,system:brief},{path:sft.jsonl,columns:{text:prompt}}]"
_STREAM = ["data.streaming=true", "args.max_steps=4"]
CASES = {
    **{
        f"{method} {peft}": [
            *(f"method={method}", f"peft={peft}", f"data.train={method}.jsonl", *_OWN.get(method, [])),
            f"model.name={'bert' if method in ('classify', 'mlm_u') else 'model'}",
        ]
        for method in RELEASED
        for peft in ("none", "lora")
    },
    "chats": ["model.name=model", "data.train=chats.jsonl", "data.train_on=last_answer", "data.eval_fraction=0.2"],
    "one source": ["model.name=model", "data.train={path:chats.jsonl,name:talk}"],
    "list": ["model.name=model", _LIST],
    "stream": [*_SFT, *_STREAM],
    "list stream": ["model.name=model", _LIST, *_STREAM],
    "typed defaults": [*_SFT, "train_batch_size=16", "args.learning_rate=2e-5", "seed=42"],
    "settings": [*_SFT, "peft=lora", "peft.r=4", "~peft.lora_alpha", "model.config={attention_dropout:0.1}", "seed=1"],
    "origin": [*_SFT, "resume_from=elsewhere", "resume_mode=fork"],
    "file": ["job.yaml", "args.warmup_steps=2"],
    "file and recipe": ["job.yaml", "recipe=qlora_8b", "peft=lora", "model.name=model"],
    "own method": [*_SFT, "method=mine", "peft=lora"],
}
RECIPES = [
    *("banking77_classify", "banking77_sft", "continued_pretraining", "contraclm_gpt2", "dpo_after_sft", "grpo_math"),
    *("full_sft_zero3", "kto_after_sft", "mlm_u_bert", "qlora_8b", "reward_model", "rlt_student", "rlt_teacher"),
    "rlt_warmup",
]
SWEEP = [*_SFT, "args.learning_rate=1e-3,1e-4", "peft=none,lora"]


def lay_out(folder):
    for name in ("model", "bert"):
        shutil.copytree(MODEL, folder / name)
    tiny.transformers.AutoTokenizer.from_pretrained(MODEL, mask_token="<|endoftext|>").save_pretrained(folder / "bert")
    tiny.transformers.BertConfig(vocab_size=320).save_pretrained(folder / "bert")
    for method in RELEASED:
        tiny.write_jsonl(folder / f"{method}.jsonl", rows(method, 12))
    tiny.write_jsonl(folder / "chats.jsonl", tiny.chat_rows(9))
    (folder / "job.yaml").write_text(
        "peft: {name: lora, r: 8}\nmodel: {name: model}\ndata: {train: chats.jsonl, max_length: 64}\n"
        "args: {optim: sgd}\n"
    )
    (folder / "cfgs" / "method").mkdir(parents=True)
    (folder / "cfgs" / "method" / "mine.yaml").write_text(
        "# @package _global_\nmethod: {name: mine, adapter_learning_rate: 3e-4}\ntrain_batch_size: 2\n"
    )


def identity(words):
    from hftrain.build import plan_job
    from hftrain.config.compose import load_config

    name = load_config(words).output_dir
    config = load_config([*words, "auto_settings=false"])  # As for a run of the first release.
    config.data.max_length = config.data.max_length and min(config.data.max_length, 500)
    return [name, plan_job(config).data.fingerprint, config.args["learning_rate"]]


def recipe_folder(name):
    from hftrain.config.compose import load_config

    needs_model = name in ("dpo_after_sft", "kto_after_sft", "reward_model", "rlt_teacher")
    return load_config([f"recipe={name}", "data.train=sft.jsonl", *["model.name=model"] * needs_model]).output_dir


def sweep_folders(monkeypatch):
    from hftrain.cli import sweep

    names = []
    monkeypatch.setattr(sweep._Trials, "_train", lambda self, config: names.append(config.output_dir))
    sweep.sweep(SWEEP)
    return names
