from tests.tasks import vision_models
from tests.tasks.case import Case

CASE = Case(
    "sft",
    vision_models.rows,
    vision_models.save_model,
    vision_models.served,
    "eval_exact_match",
    overrides=("evaluation.metrics=[exact_match]", "evaluation.max_new_tokens=4", "model.vision_tuning=trained"),
)
