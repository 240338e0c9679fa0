"""hftrain submit: queue a run on Slurm."""

import shlex
from collections.abc import Sequence

from hftrain.cluster.launch import accelerate_file
from hftrain.cluster.queueing import job_script, run_locally, submit
from hftrain.commands import command_parser
from hftrain.config.compose import load_config
from hftrain.config.credentials import refuse_removed_secrets
from hftrain.config.schema import Config
from hftrain.console import log

EXAMPLE = """\
example:
  hftrain submit my_run.yaml slurm.nodes=2 slurm.gpus=8 slurm.time=12h slurm.partition=gpu

resources (docs/slurm.md has every key):
  slurm.nodes= slurm.gpus= slurm.cpus= slurm.memory= slurm.time= slurm.partition= slurm.account= slurm.constraint=
  slurm.accelerate_config=deepspeed_zero3
"""


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "submit", "Queue a run that saves, requeues and resumes by itself. It prints the job's id.", EXAMPLE
    )
    parser.add_argument("overrides", nargs="*", metavar="[FILE.yaml] key=value", help="as for training")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--print", action="store_true", help="print the job's script, and submit nothing")
    mode.add_argument("--local", action="store_true", help="run the job on this machine, without Slurm")
    options = parser.parse_intermixed_args(argv)

    config = load_config(options.overrides)
    refuse_removed_secrets(config.to_dict())
    if config.slurm.accelerate_config:
        accelerate_file(config.slurm.accelerate_config)
    if options.print:
        print(job_script(config))
    elif options.local:
        run_locally(config)
    else:
        _check_before_queueing(config)
        job, log_file = submit(config)
        log.info(
            "Queued job %s for %s. Follow it with:\n\n    tail -F %s\n",
            job,
            config.output_dir,
            shlex.quote(str(log_file)),
        )
        print(job)


def _check_before_queueing(config: Config) -> None:
    """Whatever can be checked without the node's hardware, so that a typo costs no wait in the queue."""
    from hftrain.adapting import check_rows_early
    from hftrain.config.targets import locate
    from hftrain.hooks import resolve_hooks
    from hftrain.models.kinds import kind_of
    from hftrain.models.source import resolve_model

    if config.model.name:
        resolve_model(config.model.name)
    if not config.dataset:
        check_rows_early(config.model_copy(deep=True))
    resolve_hooks(config.hooks, config.save_final_model and kind_of(config.method.model).continues_text)
    for name, entry in config.callbacks.items():
        locate(entry.target, f"callbacks.{name}._target_")
    if config.args.keys() - {"learning_rate"}:
        from hftrain.devices.arguments import checked_args

        checked_args(locate(config.method.arguments, "method.arguments"), config.args)
    if config.hub.repo:
        from hftrain.publish.upload import check_write_access

        check_write_access(config.hub)
