"""The command line: pick the command and turn errors into exit codes. Nothing here imports torch."""

import atexit
import gc
import importlib
import keyword
import os
import sys
from collections.abc import Sequence

import hftrain
from hftrain import out_of_memory
from hftrain.console import log, set_up_output
from hftrain.errors import HftrainError, Interrupted, UserError, did_you_mean
from hftrain.masking import print_masked_traceback
from hftrain.runs import disk
from hftrain.runs.launcher import stop_launcher

# Each is a module of hftrain.commands with a main(argv).
COMMANDS = {
    "inspect": "show the tokens that a run would train on",
    "evaluate": "score a run beside its base model",
    "predict": "add a model's prediction to each row of a file",
    "chat": "talk to a trained model, or answer a file of prompts",
    "report": "write a run's curves, metrics and samples as one HTML page",
    "export": "write a standalone model from a run or checkpoint",
    "push": "upload a run's final model to the Hub",
    "submit": "queue a run on Slurm",
    "runs": "list the runs in a folder",
    "import": "convert an Axolotl, LLaMA-Factory or TRL config",
}

HELP = """\
usage: hftrain [FILE.yaml] [key=value ...] [--multirun] [--cfg]
       hftrain COMMAND --help

Fine-tune a Hugging Face model. The same command again continues an interrupted run.

example:
  hftrain model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl peft=lora output_dir=runs/a

commands:
{commands}

common keys (docs/config.md has them all):
  model.name=        a Hub id or a folder (required)
  data.train=        a file, folder, glob, URL or Hub id, or a list of them (required)
  data.eval=         held-out data, in the same forms
  method=            {method}
  peft=              {peft}
  recipe=            {recipe}
  train_batch_size=  examples per optimizer step, over all devices
  args.FIELD=        any field of TrainingArguments, such as args.learning_rate=1e-4
  output_dir=        the run folder
  hub.repo=          push the final model to this repository
  dry_run=true       report the size of the job without training

options:
  -m, --multirun     run every combination of comma-separated values
  --cfg              print the composed config and exit
  --version

exit codes: 0 finished, 2 bad config or data, 75 stopped and saved, 1 anything else
"""


def main(argv: Sequence[str] | None = None) -> None:
    set_up_output()
    sys.excepthook = print_masked_traceback
    # The libraries make a million lasting objects. Searching them for garbage adds seconds to start-up and exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with disk.explained(), out_of_memory.explained():
            _dispatch(list(sys.argv[1:] if argv is None else argv))
    except Interrupted as stop:
        log.info("%s", stop)
        stop_launcher()
        sys.exit(stop.exit_code)
    except HftrainError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(argv: list[str]) -> None:
    if argv and argv[0] in COMMANDS:
        try:
            importlib.import_module(f"hftrain.commands.{argv[0]}{'_' * keyword.iskeyword(argv[0])}").main(argv[1:])
            sys.stdout.flush()
        except BrokenPipeError:  # A reader such as `head` has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    flags = {word for word in argv if word.startswith("-")}
    overrides = [word for word in argv if word not in flags]
    if not argv or flags & {"-h", "--help"}:
        print(_help(), end="")
    elif "--version" in flags:
        print(f"hftrain {hftrain.__version__}")
    elif unknown := flags - {"-m", "--multirun", "--cfg"}:
        raise UserError(f"Unknown option {min(unknown)}. Settings are written key=value; see hftrain --help.")
    elif overrides and overrides[0].isalpha():
        raise UserError(f"Unknown command '{overrides[0]}'.{did_you_mean(overrides[0], COMMANDS)} See hftrain --help.")
    elif "--cfg" in flags:
        from hftrain.config.compose import load_config, to_yaml

        print(to_yaml(load_config(overrides).to_dict()), end="")
    elif flags:
        from hftrain.cli.sweep import sweep

        sweep(overrides)
    else:
        from hftrain.config.compose import load_config
        from hftrain.start import start

        start(load_config(overrides))


def _help() -> str:
    from hftrain.config.groups import GROUPS, choices

    commands = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return HELP.format(commands=commands, **{group: ", ".join(choices(group)) for group in GROUPS})
