from hftrain.config.section import Section


class EvaluationConfig(Section):
    pass
