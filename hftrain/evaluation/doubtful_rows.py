"""What a finished training shows of its data: the classes' sizes, and the rows that are probably wrong."""

from pathlib import Path
from typing import Any

from hftrain.batching.row_losses import read_sums, suspects
from hftrain.console import log
from hftrain.data.prepared import PreparedData
from hftrain.errors import UserError
from hftrain.evaluation.shown_examples import shown_row
from hftrain.runs.review import Review

_MOST_SUSPECTS, _WITH_PREVIEWS, _LONGEST_TEXT = 1000, 20, 600


def review_rows(data: PreparedData, last_checkpoint: Path) -> Review:
    if not (encoder := data.encoder) or data.summary.get("streaming"):
        return {}
    review = Review(classes=encoder.count_classes(getattr(data.train, "examples", data.train)))
    indices, losses = [], []
    if (sums := read_sums(last_checkpoint, data.fingerprint)) is not None:
        indices, losses = (each.tolist() for each in suspects(sums, encoder.least_suspect_loss))
        review["suspect_count"] = len(indices)
    try:
        found, groups = data.training_rows(indices[:_MOST_SUSPECTS]), data.contradictions()
    except (UserError, OSError) as error:  # The files may have gone while the run trained.
        log.warning("The doubtful rows cannot be listed: %s", error)
        return review
    review["suspects"] = [
        _short(shown_row(*row, encoder, number < _WITH_PREVIEWS)) | {"loss": losses[number]}
        for number, row in enumerate(found)
    ]
    review["contradictions"] = [
        [_short(shown_row(*row, encoder, number < _WITH_PREVIEWS)) for row in group]
        for number, group in enumerate(groups)
    ]
    return review


def _short(row: dict[str, Any]) -> dict[str, Any]:
    """A question comes last in its prompt. Entities point into their text, which therefore stays whole."""
    prompt, reference = row["prompt"], row["reference"]
    if len(prompt) > _LONGEST_TEXT and "entities" not in row:
        prompt = f"… {prompt[-_LONGEST_TEXT:]}"
    return row | {"prompt": prompt, "reference": reference[:_LONGEST_TEXT] + " …" * (len(reference) > _LONGEST_TEXT)}
