from hftrain.config.section import Section


class SlurmConfig(Section):
    pass
