"""The `hub.*` keys."""

import re

from pydantic import field_validator

from hftrain.config.section import Section

REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\w([\w.-]*\w)?/)?\w([\w.-]{0,94}\w)?", re.ASCII)


class HubConfig(Section):
    repo: str | None = None
    """`OWNER/NAME` on the Hub. Setting it turns the push on."""
    private: bool = True
    """Create the repository as private. One that is already public is refused unless this is false."""
    tags: list[str] = []
    """More tags for the model card."""
    license: str | None = None
    """The card's licence, such as `mit`. By default it is the base model's, where that is known."""
    card_samples: bool = False
    """Show held-out prompts and replies from `hftrain evaluate` in the card. They are your data."""

    @field_validator("repo")
    @classmethod
    def _is_repo_id(cls, repo: str | None) -> str | None:
        if repo is not None and not REPO_ID.fullmatch(repo):
            raise ValueError(f"'{repo}' is not a repository id. Write OWNER/NAME, with letters, digits, '-', '_', '.'.")
        return repo

    @field_validator("tags", mode="before")
    @classmethod
    def _one_tag_is_a_list(cls, tags: object) -> object:
        return [tags] if isinstance(tags, str) else tags
