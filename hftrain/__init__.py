"""Fine-tune Hugging Face models on exactly the right tokens, without losing a run or wasting compute."""

import sys
from collections.abc import Sequence

from hftrain.errors import Interrupted, UserError
from hftrain.moved import MovedModules
from hftrain.result import RunResult

__all__ = ["Interrupted", "RunResult", "UserError", "train"]
__version__ = "0.1.0"

sys.meta_path.append(MovedModules())


def train(overrides: Sequence[str]) -> RunResult:
    """Run what `hftrain OVERRIDES` runs. Raises UserError for exit code 2 and Interrupted for 75."""
    from hftrain.config.compose import load_config
    from hftrain.console import set_up_output
    from hftrain.start import start

    set_up_output()
    return start(load_config(overrides))
