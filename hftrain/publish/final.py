"""Write final/: the checkpoint's model and tokenizer, reloaded and checked, with a card."""

from pathlib import Path

from hftrain.config.compose import to_yaml
from hftrain.config.schema import Config
from hftrain.models.source import make_config_loadable
from hftrain.publish.base_copy import add_base_if_needed
from hftrain.publish.card import read_snippet, write_card
from hftrain.publish.model_files import copy_model, replacing
from hftrain.publish.privacy import public_config
from hftrain.publish.verify import check_reloads
from hftrain.runs.checkpoints import step_of
from hftrain.runs.exported import check_weights, refuse_added_weights


def export_final(checkpoint: Path, output_dir: Path, config: Config) -> None:
    """An earlier final/ stays in place until the new one has passed its check."""
    checkpoint, output_dir = Path(checkpoint), Path(output_dir)
    refuse_added_weights(checkpoint)
    with replacing(output_dir / "final") as folder:
        copy_model(checkpoint, folder)
        check_weights(folder)  # The base under an adapter may be another run's.
        make_config_loadable(folder)
        check_reloads(folder, checkpoint, config)
        add_base_if_needed(folder, config)
        describe(folder, output_dir, config, step_of(checkpoint))


def describe(folder: Path, run_dir: Path, config: Config, step: int | None) -> None:
    """Add the card and the config to a folder that holds the run's model at this step."""
    (folder / "config.yaml").write_text(to_yaml(public_config(config.to_dict())), encoding="utf-8")
    write_card(folder, run_dir, config, step)


def loading_hint(model_dir: Path) -> str:
    """The lines of the card's snippet that load the model, indented for the terminal."""
    loading = read_snippet(Path(model_dir), name=str(model_dir)).split("\n\n")[:2]
    return "\n".join(f"    {line}" for part in loading for line in part.splitlines())
