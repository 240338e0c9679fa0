"""What comes before the libraries are imported, which takes seconds."""

from hftrain import shortcuts
from hftrain.adapting import check_rows_early
from hftrain.config.credentials import refuse_removed_secrets
from hftrain.config.schema import Config
from hftrain.data.corrections import explaining_refusals
from hftrain.result import RunResult
from hftrain.runs import disk
from hftrain.runs.stop import stop_signals


def start(config: Config) -> RunResult:
    refuse_removed_secrets(config.to_dict())
    with stop_signals(), disk.explained():
        if not config.dataset:
            with explaining_refusals(config.output_dir):
                check_rows_early(config)
        return import_and_run(config)


def import_and_run(config: Config) -> RunResult:
    with shortcuts.importing_for_a_command():
        from hftrain.run import run

    with shortcuts.fewer_full_collections(), shortcuts.skipping_unused_packages(), shortcuts.remembering_the_hub():
        return run(config)
