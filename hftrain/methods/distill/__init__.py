"""Distillation: the student learns a frozen teacher's probabilities of every token, and not only the data's token."""

from hftrain.methods.distill.distill_trainer import DistillTrainer

__all__ = ["DistillTrainer"]
