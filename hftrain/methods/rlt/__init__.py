"""Reinforcement-learned teachers: a warm-up (`layout`), GRPO (`teacher`), then a student's data (`explain`)."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """Configs name the teacher's classes by this package. They need TRL, and the warm-up must run without it."""
    if name not in ("RltArguments", "RltEncoder", "RltTrainer"):
        raise AttributeError(name)
    return getattr(import_module("hftrain.methods.rlt.teacher"), name)
