from hftrain.config.section import Section


class CheckpointsConfig(Section):
    pass


class TrackingConfig(Section):
    pass
