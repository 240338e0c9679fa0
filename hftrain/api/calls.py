"""The work behind the functions of `hftrain`, which has their signatures and docs."""

from typing import Any

from hftrain.api.given_settings import as_overrides
from hftrain.api.isolation import borrowed_libraries, isolated
from hftrain.config.compose import load_config
from hftrain.result import RunResult
from hftrain.runs.stop import stop_signals
from hftrain.start import start


@isolated
def train(overrides: Any, **given: Any) -> RunResult:
    config = load_config(as_overrides(overrides, **given))
    with stop_signals(), borrowed_libraries():
        return start(config)
