from hftrain.config.section import Section


class DataConfig(Section):
    train: str | None = None
    shuffle: bool = True
