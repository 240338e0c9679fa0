"""Put the global random generators back as they were."""

import random

import numpy as np
import torch


class RandomState:
    def __init__(self) -> None:
        self.python, self.numpy, self.cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self.device = torch.get_device_module().get_rng_state() if torch.accelerator.is_available() else None

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.device is not None:
            torch.get_device_module().set_rng_state(self.device)
