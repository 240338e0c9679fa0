"""Hand a config's credentials to a job through its environment, so that none of its files holds them."""

from typing import Any

from hftrain.config.credentials import redact_settings
from hftrain.config.roles import Key, each_setting, map_settings
from hftrain.config.schema import Config
from hftrain.config.yaml_text import to_yaml


class Handover:
    """A variable for each setting that holds a credential. Slurm keeps a job's environment when it requeues it."""

    def __init__(self, config: Config) -> None:
        settings = [(key, value) for key, value in each_setting(config.to_dict()) if isinstance(value, str | int)]
        secret = [(key, value) for key, value in settings if redact_settings(value, key) != value]
        self._variables = {setting: f"HFTRAIN_SETTING_{number}" for number, setting in enumerate(secret, 1)}
        self.environment = {name: str(value) for (_, value), name in self._variables.items()}

    def config_file(self, values: dict[str, Any]) -> str:
        references = []

        def refer(key: Key, value: Any) -> Any:
            if not (name := self._variables.get((key, value))):
                return value
            text = f"${{oc.env:{name}}}"
            references.append(text if isinstance(value, str) else f"${{oc.decode:{text}}}")
            return references[-1]

        return to_yaml(map_settings(refer, values), references)

    def shell_line(self, line: str) -> str:
        name = self._variables.get((("slurm", "setup"), line))
        return f'eval "${name}"' if name else line
