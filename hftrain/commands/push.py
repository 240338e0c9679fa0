"""hftrain push: upload a run's final model to the Hub."""

import shlex
from collections.abc import Sequence

import yaml
from pydantic import ValidationError

from hftrain.commands import command_parser
from hftrain.config.hub import HubConfig
from hftrain.config.overrides import hydra_value, key_of, parse_value
from hftrain.config.roles import Key
from hftrain.config.yaml_text import parse_yaml
from hftrain.console import log
from hftrain.errors import UserError, did_you_mean
from hftrain.runs.folder import find_run, read_config


def main(argv: Sequence[str]) -> None:
    parser = command_parser(
        "push",
        "Upload a run's final/ to the Hub: after a failed push, or to another repository.",
        "example:\n  hftrain push runs/a hub.repo=me/my-model",
    )
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("overrides", nargs="*", metavar="hub.KEY=VALUE", help="changes to the run's own hub settings")
    arguments = parser.parse_args(argv)

    run_dir = find_run(arguments.run)
    hub = _hub_config(read_config(run_dir).get("hub") or {}, arguments.overrides)
    if not hub.repo:
        raise UserError(
            f"This run has no hub.repo. Name one: hftrain push {shlex.quote(arguments.run)} hub.repo=OWNER/NAME"
        )

    from hftrain.publish.upload import push_final

    log.info("On the Hub: %s", push_final(run_dir, hub))


def _hub_config(saved: dict[str, object], overrides: Sequence[str]) -> HubConfig:
    keys = [f"hub.{name}" for name in HubConfig.model_fields]
    values = dict(saved)
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if key not in keys or not equals:
            raise UserError(f"'{override}': push takes KEY=VALUE for {', '.join(keys)}.{did_you_mean(key, keys)}")
        try:
            values[key.removeprefix("hub.")] = _read_value(key_of(key), value)
        except yaml.YAMLError as error:
            raise UserError(f"Cannot read '{override}'. Write a list as hub.tags=[one,two].") from error
    try:
        return HubConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"hub.{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from error


def _read_value(key: Key, value: str) -> object:
    """As the training command reads it. push also takes YAML that is no single value to Hydra, such as `a,b` or `~`."""
    parsed = parse_value(hydra_value(key, value, sweep=False)) if value and parse_value(value) else None
    return parsed.value() if parsed and not parsed.is_sweep_override() else parse_yaml(value, key)
