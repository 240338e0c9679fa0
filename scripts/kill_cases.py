"""What the kill test trains: every method, with the settings that give a run state of its own."""

import importlib
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS = 24
ZERO3 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "stage3_param_persistence_threshold": 0,  # Or no weight of a tiny model would be partitioned.
        "reduce_bucket_size": 100_000,
    },
}
_EMA = "callbacks.ema._target_=hftrain.methods.ema.Ema"
_LORA = "peft=lora peft.lora_dropout=0.1"
_DROPOUT = "args.disable_dropout=false"
_SYNC = "args.sync_ref_model=true args.ref_model_sync_steps=5"
_BEST = "args.eval_steps=3 args.load_best_model_at_end=true evaluation.patience=3"
_BERT_DROPOUT = "model.config.hidden_dropout_prob=0.1"
# A name begins with its method. Each case has the engines that it runs on, and its overrides.
CASES = {
    "sft": ("single ddp zero3", "packing.token_budget=64"),
    "sft-lora-ema": ("single ddp", f"{_LORA} {_EMA}"),
    "sft-stream": ("single", "data.streaming=true"),
    "sft-best": ("single", f"{_BEST} args.learning_rate=0.1 args.lr_scheduler_type=reduce_lr_on_plateau"),
    "classify": ("single", _BERT_DROPOUT),
    "regress": ("single", f"{_BERT_DROPOUT} {_EMA}"),
    "multilabel": ("single", f"{_BERT_DROPOUT} {_LORA}"),
    "tag": ("single", f"{_BERT_DROPOUT} data.max_length=8"),
    "seq2seq": ("single ddp", "model.config.dropout=0.1 evaluation.max_new_tokens=4"),
    "embed": ("single ddp zero3", _BERT_DROPOUT),
    "rerank": ("single", _BERT_DROPOUT),
    "classify_image": ("single ddp", "model.config.hidden_dropout_prob=0.1"),
    "transcribe": ("single", "model.config.dropout=0.1"),
    "vision": ("single ddp zero3", "model.config.text_config.attention_dropout=0.1 packing.token_budget=64"),
    "distill": ("single ddp", f"{_LORA} trainer.answers=student trainer.max_new_tokens=4 trainer.label_weight=0.5"),
    "mlm_u": ("single", _BERT_DROPOUT),
    "contraclm": ("single", "trainer.views=two_passes"),
    "dpo-sync": ("single zero3", f"{_SYNC} {_DROPOUT} {_EMA}"),
    "dpo-precomputed": ("single", f"args.precompute_ref_log_probs=true {_DROPOUT} {_LORA}"),
    "kto": ("single ddp", f"{_SYNC} {_DROPOUT}"),
    "reward": ("single", f"{_BEST} {_DROPOUT} args.gradient_accumulation_steps=2"),
    "grpo": ("single", _LORA),
    "grpo-iterations": ("single ddp zero3", f"args.num_iterations=3 {_SYNC}"),
    "grpo-generation-batch": ("single", "args.generation_batch_size=48"),
    "grpo-uneven-epoch": ("single", "args.steps_per_generation=3 args.per_device_train_batch_size=4"),
    "rlt": ("single", "args.num_iterations=3 args.ref_model_sync_steps=5"),
}


def make_inputs(work: Path, names: list[str]) -> None:
    """Write the models and the data, and each case's overrides into cases.json."""
    sys.path.insert(0, str(ROOT))
    from tests import tiny
    from tests.methods import cases

    llama, bert = tiny.save_model(work / "llama", attention_dropout=0.1), cases.save_bert(work / "bert")
    (work / "zero3.json").write_text(json.dumps(ZERO3))
    overrides = {}
    (work / "data").mkdir()
    for name in names:
        method, own = name.partition("-")[0], CASES[name][1]
        if method in cases.METHODS:
            words = cases.overrides(method, work / "data", llama, bert)
            rows = tiny.chat_rows(22) if method == "sft" else cases.rows(method, 22)
        else:
            task = importlib.import_module(f"tests.tasks.case_{method}").CASE
            (work / f"{name}-model").mkdir()
            words, rows = task.words(work / "data", task.save_model(work / f"{name}-model")), task.rows(22, 0)
        overrides[name] = [
            *words,
            f"data.train={tiny.write_jsonl(work / 'data' / f'{method}-train.jsonl', rows)}",
            *(f"args.max_steps={STEPS}", "args.save_steps=2", "args.save_total_limit=2", "args.logging_steps=4"),
            *("args.learning_rate=1e-3", "args.use_cpu=true", *own.split()),
        ]
    (work / "cases.json").write_text(json.dumps(overrides))
