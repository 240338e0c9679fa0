"""`--multirun`: Hydra chooses the trials, and each one is an ordinary run in a folder of its own.

A trial's folder follows from its settings alone, so the same command again skips the finished trials and
continues the interrupted one.
"""

import gc
import importlib.util
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from hftrain.config.compose import from_composed, hydra_overrides
from hftrain.config.defaults import Request
from hftrain.config.identity import digest
from hftrain.config.paths import CONFIG_DIR
from hftrain.config.schema import Config
from hftrain.console import is_main_process, log
from hftrain.engine import world_size
from hftrain.errors import Diverged, HftrainError, Interrupted, UserError, did_you_mean, missing_extra
from hftrain.runs.listing import list_runs, print_runs
from hftrain.runs.secrets import redact
from hftrain.runs.stop import Stop, stop_signals

DEFAULT_FOLDER = "runs/sweep"
# A seeded sampler proposes the same trials again, which is what lets a sweep continue.
_OPTUNA_DEFAULTS = {"hydra.sweeper.sampler.seed": 0, "hydra.sweeper.max_failure_rate": 1.0}
_RESULTS = "optimization_results.yaml"


class _EndSweep(BaseException):
    """Carries an error past Hydra's launcher, which goes on to the next trial after any Exception."""


def sweep(argv: Sequence[str]) -> None:
    overrides = hydra_overrides(argv, sweep=True)
    # Hydra's own files hold the unredacted config, and every rank writes them, so they go to a scratch folder.
    with stop_signals() as stop, tempfile.TemporaryDirectory() as scratch:
        try:
            trials = _Trials(overrides, stop)
            with initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
                hydra: Any = GlobalHydra.instance().hydra
                hydra.multirun("config", trials.run, [*trials.overrides, f"hydra.sweep.dir='{scratch}'"])
        except _EndSweep as end:
            raise end.args[0] from end.args[0].__cause__
        except HydraException as error:
            hint = " A range such as interval(...) needs hydra/sweeper=optuna." if "INTERVAL" in str(error) else ""
            raise UserError(f"Cannot set up the sweep: {error}{hint}") from error
        except ValueError:
            if trials.finished or not trials.failed:  # Optuna has no best trial when all have failed.
                raise
        trials.report(Path(scratch) / _RESULTS)


class _Trials:
    def __init__(self, overrides: list[str], stop: Stop) -> None:
        # The last word on a key wins, as in a single run. Sweepers would otherwise choose for themselves.
        overrides = list({word.partition("=")[0]: word for word in overrides}.values())
        parsed = OverridesParser.create().parse_overrides(overrides)
        self.fixed = {item.key_or_group: item.value() for item in parsed if not item.is_sweep_override()}
        if "hydra/launcher" in self.fixed:
            raise UserError("Trials run one after another, so hydra/launcher does not apply. See docs/sweeps.md.")
        self.optuna = self.fixed.get("hydra/sweeper") == "optuna"
        if self.optuna and not importlib.util.find_spec("optuna"):
            raise missing_extra("hydra/sweeper=optuna", "sweep")
        defaults = [f"++{key}={value}" for key, value in _OPTUNA_DEFAULTS.items() if self.optuna]
        if self.fixed.get("hydra/sweeper/sampler") == "grid":
            defaults = defaults[1:]  # It takes no seed, and visits every point anyway.
        self.overrides = defaults + overrides
        self.stop = stop
        self.root = Path(DEFAULT_FOLDER)
        self.finished: list[str] = []
        self.failed: list[str] = []

    def run(self, composed: DictConfig) -> float | list[float] | None:
        try:
            self.stop.check()
            config = self._configure(composed)
            return self._train(config)
        except (UserError, Interrupted) as error:
            raise _EndSweep(error) from None
        except Exception as error:
            if world_size() > 1 and not isinstance(error, Diverged):  # The ranks may no longer be in step.
                raise _EndSweep(error) from None
            name = (self.failed or [""])[-1]
            if is_main_process():
                log.error("The trial in %s failed: %s", name, error)
            if self.optuna:
                raise  # Optuna records the failure and goes on.
            return None
        finally:
            gc.collect()

    def _configure(self, composed: DictConfig) -> Config:
        chosen = [word.lstrip("+") for word in HydraConfig.get().overrides.task]
        swept = [word for word in chosen if word.lstrip("~").partition("=")[0] not in self.fixed]
        self.root = Path(composed.output_dir or str(self.fixed.get("hydra.sweep.dir", DEFAULT_FOLDER)))
        config = from_composed(
            composed, chosen, lambda config, request: str(self.root / _folder_name(config, request, swept))
        )
        if self.optuna and not config.optimized_metrics:
            raise UserError("Optuna needs to know what to optimize. Add, for example, optimized_metrics=eval_loss.")
        config.tracking.group = config.tracking.group or self.root.name
        log.info("\nTrial %d: %s", HydraConfig.get().job.num + 1, redact(" ".join(swept)))
        return config

    def _train(self, config: Config) -> float | list[float] | None:
        from hftrain.run import run

        self.failed.append(config.output_dir)
        metrics = run(config).metrics
        self.finished.append(self.failed.pop())
        wanted = config.optimized_metrics
        if not wanted or config.dry_run or config.debug:
            return 0.0
        names = [wanted] if isinstance(wanted, str) else wanted
        for name in names:
            if name not in metrics:
                raise UserError(
                    f"optimized_metrics: the run logged no '{name}'.{did_you_mean(name, metrics)} "
                    f"Choose from: {', '.join(sorted(metrics))}."
                )
        return metrics[names[0]] if len(names) == 1 else [metrics[name] for name in names]

    def report(self, results: Path) -> None:
        if is_main_process() and self.root.is_dir() and (runs := list_runs(self.root)):
            log.info("")
            print_runs(runs)
            if results.exists():
                log.info("Optuna's best settings are in %s", shutil.copy(results, self.root))
        if self.failed and not (self.optuna and self.finished):
            count = len(self.failed) + len(self.finished)
            raise HftrainError(f"{len(self.failed)} of {count} trials failed. Each one's train.log says why.")


def _folder_name(config: Config, request: Request, swept: list[str]) -> str:
    """The swept values for people to read, then a digest that keeps different trials apart."""
    labels = []
    for word in sorted(swept):
        key, _, value = word.partition("=")
        value = re.sub(r"\d\.\d{5,}(e-?\d+)?", lambda number: f"{float(number[0]):.3g}", redact(value, key))
        labels.append(f"{key.rpartition('.')[2]}-{value.rstrip('/').rpartition('/')[2]}")
    label = re.sub(r"[^\w.-]+", "", "_".join(labels))[:80] or "trial"
    return f"{label}-{digest(config, request, sorted(swept))[:6]}"
