"""A run's results from `hftrain evaluate`: the latest in evaluation.json, and those on other data in a folder."""

import json
import re
from pathlib import Path
from typing import Any

from hftrain.console import log
from hftrain.runs.folder import write_json
from hftrain.runs.quality import EVALUATION, OTHER_EVALUATIONS


def keep_evaluation(run: Path, result: dict[str, Any]) -> None:
    """It replaces only an earlier result on the same rows."""
    latest, others = run / EVALUATION, run / OTHER_EVALUATIONS
    if (earlier := _read(latest)) and _file_name(earlier) != _file_name(result):
        others.mkdir(exist_ok=True)
        write_json(others / _file_name(earlier), earlier)
    write_json(latest, result)
    (others / _file_name(result)).unlink(missing_ok=True)


def read_evaluations(run: Path) -> list[dict[str, Any]]:
    """The latest comes first."""
    paths = [run / EVALUATION, *sorted((run / OTHER_EVALUATIONS).glob("*.json"))]
    return [result for path in paths if (result := _read(path))]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        log.warning("%s is damaged, so it is left out. 'hftrain evaluate' writes it again.", path)
        return {}


def _file_name(result: dict[str, Any]) -> str:
    data = result.get("data") or {}
    sources = re.sub(r"[^\w+-]", "_", "+".join(data.get("sources", [])))[:60]
    return f"{sources}-{data.get('fingerprint') or data.get('examples')}.json"
