"""One timed training run of hftrain or a peer. speed.py starts it in a process of its own, and reads its JSON.

Every contender reads the same token ids and labels in the same order. The first step warms up: it is not timed, and
its learning rate is 0, so that the first timed step's loss is that of the same weights for all.
"""

import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
ON_GPU = torch.cuda.is_available()
GPU_PEERS = [f"{name}:{how}" for name in ("trainer", "trl") for how in ("4:sorted", "16:sorted", "16:padding-free")]
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Job = dict[str, Any]
"""contender, model, data, output_dir, batch, steps, tuning (lora or full), precision (a key of DTYPES), and the time
at which its process was launched."""


def has_bf16_gpu() -> bool:
    return ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)


class Measured(BaseException):
    """Ends a run after its last step, before anything is saved."""


class Measure(transformers.TrainerCallback):
    def __init__(self, launched: float, file: str | None = None) -> None:
        self.launched, self.file = launched, file
        self.result: dict[str, Any] = {"losses": []}
        self.ends: list[float] = []

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if self.ends:
            return
        self.result["start_up"] = time.time() - self.launched
        kinds = {"weights": model.get_input_embeddings().weight}
        kinds["trained"] = next(weight for weight in model.parameters() if weight.requires_grad)
        self.result["dtypes"] = {kind: str(weight.dtype).removeprefix("torch.") for kind, weight in kinds.items()}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if state.global_step > 1:
            self.result["losses"].append(logs["loss"])
        if state.global_step == state.max_steps:
            self.result["step"] = (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)
            self.result["peak_bytes"] = peak_bytes()
            if self.file:
                Path(self.file).write_text(json.dumps(self.result))
            raise Measured


def peak_bytes() -> int:
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare_with_trl(contenders: list[str]) -> None:
    """Run the script at hand again for each, with `--inside`. Its last line must be a `Measure`'s result."""
    steps = {}
    for contender in contenders:
        done = subprocess.run([sys.executable, *sys.argv, f"--inside={contender}"], check=True, stdout=subprocess.PIPE)
        result = json.loads(done.stdout.splitlines()[-1])
        steps[contender] = result["step"]
        print(f"{contender:8} {result['step']:.2f} s a step, {result['peak_bytes'] / 1e9:.2f} GB", flush=True)
    if "hftrain" in steps and len(steps) > 1:
        ours = steps.pop("hftrain")
        print(f"A step is {min(steps.values()) / ours:.2f}x as fast as TRL's best.")


def measure(job: Job) -> dict[str, Any]:
    callback = Measure(job["launched"])
    with contextlib.suppress(Measured):
        (run_hftrain if job["contender"] == "hftrain" else run_peer)(job, callback)
    return callback.result


def shared_arguments(job: Job) -> dict[str, Any]:
    return {
        "max_steps": job["steps"],
        "learning_rate": 2e-5 if job["tuning"] == "full" else 2e-4,
        "warmup_steps": 1,
        "logging_steps": 1,
        "bf16": job["precision"] == "bf16",
        "fp16": job["precision"] == "fp16",
    }


def hftrain_settings(job: Job) -> dict[str, Any]:
    """The defaults, but for what all contenders share."""
    return {
        "model.name": job["model"],
        "model.dtype": "float32" if job["precision"] == "float32" else "auto",
        "peft": job["tuning"].replace("full", "none"),
        "data.train": job["data"],
        "data.shuffle": False,
        "train_batch_size": job["batch"],
        "output_dir": job["output_dir"],
    } | {f"args.{name}": value for name, value in shared_arguments(job).items()}


def command(job: Job, file: Path) -> list[str]:
    """Each is started as its users start it: hftrain by its command, and a peer as a script."""
    if job["contender"] != "hftrain":
        return [sys.executable, __file__, json.dumps(job), str(file)]
    callback = {"_target_": "speed_contenders.Measure", "launched": job["launched"], "file": str(file)}
    settings = hftrain_settings(job) | {f"callbacks.measure.{name}": value for name, value in callback.items()}
    return [sys.executable, "-m", "hftrain", *(f"{name}={value}" for name, value in settings.items())]


def run_hftrain(job: Job, callback: Measure) -> None:
    import hftrain

    hftrain.train(hftrain_settings(job), callbacks=[callback])


def run_peer(job: Job, callback: Measure) -> None:
    import datasets
    import peft

    name, micro_batch, *options = job["contender"].split(":")
    size, batch = min(int(micro_batch), job["batch"]), job["batch"]
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    if "sorted" in options:  # The best that grouping by length can do without moving an example to another step.
        steps = (rows[start : start + batch] for start in range(0, len(rows), batch))
        rows = [row for step in steps for row in sorted(step, key=lambda row: len(row["input_ids"]))]
    flash = has_bf16_gpu() and job["precision"] != "float32" and transformers.utils.is_flash_attn_2_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    dtype = DTYPES[job["precision"]] if job["tuning"] == "lora" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, attn_implementation="flash_attention_2" if flash else None
    )
    model.config.use_cache = False  # With a cache, SDPA lets the examples of a padding-free row see each other.
    if job["tuning"] == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    settings = shared_arguments(job) | {
        "output_dir": job["output_dir"],
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": batch // size,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not ON_GPU,
        "tf32": (has_bf16_gpu() and job["precision"] != "float32") or None,
    }
    common = {
        "model": model,
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": tokenizer,
        "callbacks": [callback],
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


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]))))
