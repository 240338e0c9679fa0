"""One timed training run, in a process of its own. benchmarks/speed.py starts it and reads the JSON that it writes."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
ON_GPU = torch.cuda.is_available()
BF16 = ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)


class Measure(TrainerCallback):
    """Times the steps, and ends the process after the last, before anything is saved."""

    def __init__(self, result_file: str) -> None:
        self.result_file = Path(result_file)
        self.started = 0.0
        self.ends: list[float] = []
        self.losses: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = self.started or time.time()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.time())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        self.losses.append(logs["loss"])
        if state.global_step < state.max_steps:
            return
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        result = {
            "start_up": self.started - psutil.Process().create_time(),
            "step": (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1),
            "peak_bytes": torch.cuda.max_memory_allocated() if ON_GPU else host_peak,
            "losses": self.losses,
        }
        self.result_file.write_text(json.dumps(result))
        sys.exit(0)


def hftrain_overrides(job: dict[str, Any]) -> list[str]:
    """The defaults, but for the batch, the order and the length that all contenders share."""
    return [
        *(f"model.name={job['model']}", f"data.train={job['data']}", f"peft={job['tuning'].replace('full', 'none')}"),
        *(f"train_batch_size={job['batch']}", "data.shuffle=false", f"output_dir={job['scratch']}/run"),
        *(f"args.max_steps={job['steps']}", "args.logging_steps=1", f"args.learning_rate={job['learning_rate']}"),
    ]


def run_hftrain(job: dict[str, Any]) -> None:
    import hftrain

    measure = ["callbacks.measure._target_=__main__.Measure", f"callbacks.measure.result_file={job['result']}"]
    hftrain.train(hftrain_overrides(job) + measure)


def run_estimate(job: dict[str, Any]) -> None:
    import hftrain

    Path(job["result"]).write_text(json.dumps(hftrain.train([*hftrain_overrides(job), "dry_run=true"]).metrics))


def peer_arguments(job: dict[str, Any], micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": f"{job['scratch']}/run",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job["batch"] // micro_batch,
        "max_steps": job["steps"],
        "learning_rate": job["learning_rate"],
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": not ON_GPU,
        "bf16": BF16,
        "fp16": ON_GPU and not BF16,
        "tf32": BF16 or None,
    }


def run_peer(job: dict[str, Any]) -> None:
    """Peers get the token ids and labels that hftrain trains on, so that the losses can be compared."""
    import datasets
    import peft
    import transformers

    name, micro_batch, *options = job["contender"].split(":")
    size, batch = int(micro_batch), job["batch"]
    rows = json.loads(Path(job["examples"]).read_text())
    if "sorted" in options:  # The best that grouping by length can do without moving an example to another step.
        steps = (rows[start : start + batch] for start in range(0, len(rows), batch))
        rows = [row for step in steps for row in sorted(step, key=lambda row: len(row["input_ids"]))]
    dtype = (torch.bfloat16 if BF16 else torch.float16) if ON_GPU and job["tuning"] == "lora" else torch.float32
    flash = ON_GPU and transformers.utils.is_flash_attn_2_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, attn_implementation="flash_attention_2" if flash else None
    )
    if job["tuning"] == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    settings = peer_arguments(job, size) | {"train_sampling_strategy": "sequential", "activation_checkpointing": False}
    common = {
        "model": model,
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": tokenizer,
        "callbacks": [Measure(job["result"])],
    }
    if name == "trl":
        import trl

        # TRL's packing moves examples between steps. Padding-free runs the same kernels, and keeps the steps.
        arguments = trl.SFTConfig(**settings, padding_free="padding-free" in options, max_length=None)
        trl.SFTTrainer(args=arguments, **common).train()
    else:
        flattening, padding = transformers.DataCollatorWithFlattening(), transformers.DataCollatorForSeq2Seq(tokenizer)
        collator = flattening if "padding-free" in options else padding
        transformers.Trainer(args=transformers.TrainingArguments(**settings), data_collator=collator, **common).train()


def run_llamafactory(job: dict[str, Any]) -> None:
    """Runs under the Python of LLaMA-Factory's own environment."""
    import datasets
    from llamafactory.train.tuner import run_exp

    rows = [
        row | {"attention_mask": [1] * len(row["input_ids"])} for row in json.loads(Path(job["examples"]).read_text())
    ]
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(f"{job['scratch']}/rows")
    size = int(job["contender"].split(":")[1])
    settings = {
        "model_name_or_path": job["model"],
        "stage": "sft",
        "do_train": True,
        "finetuning_type": job["tuning"],
        "lora_rank": LORA["r"],
        "lora_alpha": LORA["lora_alpha"],
        "template": "chatml",
        "dataset": "unused",
        "tokenized_path": f"{job['scratch']}/rows",
        "disable_shuffling": True,
        "disable_gradient_checkpointing": True,
    }
    run_exp(settings | peer_arguments(job, size), callbacks=[Measure(job["result"])])


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    runners = {"hftrain": run_hftrain, "estimate": run_estimate, "llamafactory": run_llamafactory}
    runners.get(job["contender"].split(":")[0], run_peer)(job)
