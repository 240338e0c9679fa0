"""`sft` on a vision-language model. `SftTrainer.fit_config` chooses these classes for one."""

from hftrain.methods.vision_sft.vision_encoder import VisionEncoder
from hftrain.methods.vision_sft.vision_trainer import VisionTrainer

__all__ = ["VisionEncoder", "VisionTrainer"]
