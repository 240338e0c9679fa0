"""What the model decides of a config: `sft` on a vision-language model reads pictures, and has classes of its own."""

from dataclasses import replace

from hftrain.config.schema import Config
from hftrain.data.sources import check_first_rows
from hftrain.errors import UserError
from hftrain.models.kinds import kind_of
from hftrain.rows.purpose import CHATS, Purpose, purpose_of
from hftrain.traits import trainer_class, traits_of


def fit_to_model(config: Config) -> None:
    """Changes the config, which is then stored as it is. Doing it again changes nothing."""
    traits_of(trainer_class(config.trainer)).fit_config(config)
    given = {
        "processor_config": config.model.processor_config,
        "vision_tuning": config.model.vision_tuning == "trained",
    }
    for name in (name for name, is_given in given.items() if is_given):
        if not kind_of(config.method.model).sees_pictures:
            raise UserError(f"model.{name} applies only to method=sft on a vision-language model. Remove it.")


def check_rows_early(config: Config) -> None:
    """Before the libraries are imported. The model is asked only if it matters whether it takes pictures."""
    purpose = purpose_of(config.method)
    if (error := _refusal(config, purpose)) is None:
        return
    if purpose == CHATS and str(_refusal(config, replace(purpose, pictures=True))) != str(error):
        fit_to_model(config)
        error = _refusal(config, purpose_of(config.method))
    if error:
        raise error


def _refusal(config: Config, purpose: Purpose) -> UserError | None:
    try:
        check_first_rows(config.data, purpose)
    except UserError as error:
        return error
    return None
