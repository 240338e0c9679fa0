"""The bases of the typed config. A field's docstring is its entry in docs/config.md."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    """A group of keys that accepts no others."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)


class OpenSection(Section):
    """A group whose further keys are keyword arguments for the thing that it builds."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Target(OpenSection):
    """A function or class, with its keyword arguments."""

    target: str = Field(alias="_target_")
    """The dotted path of a function or class. Sibling keys are its keyword arguments."""
