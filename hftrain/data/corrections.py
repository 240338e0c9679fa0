"""A run's files may be read otherwise than when it started, because a release has corrected the reading. Say so."""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hftrain.config.schema import Config
from hftrain.console import log
from hftrain.data.prepared import PreparedData
from hftrain.errors import UserError
from hftrain.rows.reasons import count_lines
from hftrain.runs.changes import CONTENT, check_settings
from hftrain.runs.checkpoints import list_checkpoints, read_manifest
from hftrain.runs.folder import is_run, read_state
from hftrain.runs.stored import RunJson

_EARLIER = "An earlier release of hftrain started the run in {folder}, and this one reads data more exactly."
_MORE = "docs/upgrading.md lists the corrections, with the settings that undo them."
_FIRST_SWITCHES = re.compile(r"\.(weight|loss|train|training)$")  # The first release read these too.


@contextlib.contextmanager
def explaining_refusals(folder: str) -> Iterator[None]:
    """For an error in data that an earlier release has been training on."""
    try:
        yield
    except UserError as error:
        state = _saved_state(folder)
        sources = [source["path"] for source in state.get("data", {}).get("sources", [])]
        if not state or "defaults" in state or not any(path in str(error) for path in sources):
            raise
        raise UserError(
            f"{error}\n{_EARLIER.format(folder=folder)} The run is untouched. To continue it, add the "
            f"data.ignore or data.literal above to the same command; another data.columns makes another run. {_MORE}"
        ) from None


def check_reading(config: Config, data: PreparedData) -> None:
    """Refuse to go on with other examples than the run's own, and say what differs."""
    folder, state = Path(config.output_dir), _saved_state(config.output_dir)
    manifests = [state.get("trained") or {}, *map(read_manifest, reversed(list_checkpoints(folder)))]
    settings = next((manifest["settings"] for manifest in manifests if "settings" in manifest), None)
    if not (settings and "sources" in state.get("data", {}) and "sources" in data.summary):
        return
    was, now, is_earlier = state["data"], data.summary, "defaults" not in state
    # For a stream, or examples with today's date in them, the fingerprint covers only the files. So compare sizes too.
    sizes = ["examples", "supervised_tokens", *([] if now["has_date"] else ["tokens"])]
    if settings[CONTENT] == data.fingerprint:
        if all(was[size] == now[size] for size in sizes) or was["streaming"] != now["streaming"]:
            return
    elif not is_earlier:
        return  # The data has changed, which is reported with the other settings.
    if not config.accept_changes:
        check_settings(settings, config, settings[CONTENT], folder)  # A changed setting is the likelier cause.
    start = _EARLIER.format(folder=folder) if is_earlier else f"The run in {folder} read its data in another way."
    changes = "".join(f"\n  {line}" for line in _differences(was, now))
    what = f"{start} If the files are the same, that is why the examples differ:{changes}"
    if config.accept_changes:
        log.warning("%s\nContinuing with the new examples.", what)
        return
    undo = (
        f"add {_undoing(was, now, config.data.ignore)}. {_MORE}"
        if is_earlier
        else "restore its data.ignore and data.literal."
    )
    raise UserError(
        f"{what}\nTo train again on the new examples, choose a new output_dir. To continue on them, add "
        f"accept_changes=true. To continue on the old ones, {undo}"
    )


def _saved_state(folder: str) -> RunJson:
    """run.json, if the run has saved work. A damaged one is reported when the run is opened."""
    with contextlib.suppress(UserError):
        if is_run(folder) and (state := read_state(folder)).get("checkpoint_step"):
            return state
    return {}


def _differences(was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    sizes = {"examples": "examples", "tokens": "tokens", "supervised_tokens": "trained tokens"}
    yield ", ".join(f"{was[key]:,} -> {now[key]:,} {name}" for key, name in sizes.items())
    for old, new in zip(was["sources"], now["sources"], strict=False):
        for part, column in new["columns"].items():
            if old["columns"].get(part) != column:
                yield f"{new['path']}: {column} is now read as the {part}"
        counts = {reason: count for reason, count in new["counts"].items() if old["counts"].get(reason) != count}
        yield from (f"{new['path']}: {line}" for _, line in count_lines(counts, now["max_length"]))


def _undoing(was: dict[str, Any], now: dict[str, Any], ignored: list[str]) -> str:
    """The settings that most likely give the earlier reading."""
    names = set(ignored)
    for old, new in zip(was["sources"], now["sources"], strict=False):
        names |= set(new["columns"].values()) - set(old["columns"].values())
        names.update(name for name in new["switches"] if not _FIRST_SWITCHES.search(name))
        if new["counts"].get("dropped_labelled_false") == old["counts"].get("dropped_labelled_false"):
            names -= {old["columns"].get("label")} - set(ignored)  # The first release read `false` too.
    return "data.literal=true" + (" " + shlex.quote(f"data.ignore=[{','.join(sorted(names))}]") if names else "")
