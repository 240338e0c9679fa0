"""All that a task of one's own needs from hftrain. docs/architecture.md shows how to write one."""

from hftrain.batching.per_example import ExampleTrainer
from hftrain.batching.trainer import StepTrainer
from hftrain.data.encoder import IDS, Encoder
from hftrain.methods.sft import SftEncoder
from hftrain.models.kinds import ModelKind
from hftrain.records import IGNORE, BadRow, Example, Message, Record

__all__ = [
    "IDS",
    "IGNORE",
    "BadRow",
    "Encoder",
    "Example",
    "ExampleTrainer",
    "Message",
    "ModelKind",
    "Record",
    "SftEncoder",
    "StepTrainer",
]
