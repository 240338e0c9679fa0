from hftrain.config.section import Section


class HubConfig(Section):
    repo: str | None = None
