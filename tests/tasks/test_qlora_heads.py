"""QLoRA leaves all of a classifier's head in floating point, however many layers it has."""

import pytest
import transformers

import hftrain
from tests import tiny
from tests.tasks import case_tag, heads
from tests.tasks.case_classify import CASE

pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("family", heads.FAMILIES)
@pytest.mark.slow_after(1)
def test_it_trains_and_scores_as_it_was_trained(family, tmp_path):
    words = CASE.words(tmp_path, heads.save_family(tmp_path / "model", family))
    result = hftrain.train([*words, "peft=qlora", "args.max_steps=2"])
    scores = hftrain.evaluate(result.output_dir, base=False)
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
    assert hftrain.predict(result.output_dir, [{"text": "red"}])[0]["prediction"] in ("animal", "colour")


def test_a_tagger_with_two_layers_in_its_head(tmp_path):
    model = tiny.save_model(tmp_path / "model", "modernbert", None, auto_class=transformers.AutoModelForMaskedLM)
    result = hftrain.train([*case_tag.CASE.words(tmp_path, model), "peft=qlora", "args.max_steps=2"])
    scores = hftrain.evaluate(result.output_dir, base=False)
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-4)
