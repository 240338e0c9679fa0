"""Terminal output. Messages go to stderr, so that stdout holds only what a command was asked to print."""

import logging
import os
import warnings

from rich.console import Console

from hftrain.masking import masked

log = logging.getLogger("hftrain")
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

# Libraries read these when they are imported. A value that the user set wins.
_LIBRARY_ENVIRONMENT = {
    "HF_XET_HIGH_PERFORMANCE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "WANDB_SILENT": "true",
}


def is_main_process() -> bool:
    """Whether this is global rank 0. It is known before any process group exists."""
    return int(os.environ.get("RANK", "0")) == 0


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = masked(record.getMessage())
        if record.levelno >= logging.ERROR:
            console.print(f"Error: {message}", style="red")
        elif is_main_process() and record.levelno == logging.WARNING:
            console.print(f"Warning: {message}", style="yellow")
        elif is_main_process():
            console.print(message)


def set_up_output() -> None:
    """Show hftrain's messages and keep the libraries' out of the terminal. Call it before importing them."""
    for name, value in _LIBRARY_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if any(isinstance(handler, _TerminalHandler) for handler in log.handlers):
        return
    log.addHandler(_TerminalHandler(logging.INFO))
    log.setLevel(logging.DEBUG)
    log.propagate = False
    # Python warnings go to the "py.warnings" logger, which a run copies into train.log.
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addHandler(logging.NullHandler())
    logging.getLogger("py.warnings").propagate = False
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    # DeepSpeed's handler writes to stdout, and is added while it is imported.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    for name in ("accelerate", "bitsandbytes", "torch.distributed"):
        logging.getLogger(name).setLevel(logging.ERROR)
