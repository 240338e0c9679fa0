"""A plain PyTorch model on data that is not text: tell a wave's frequency from noisy samples of it."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Regressor(nn.Module):
    def __init__(self, samples: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(samples, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, wave: Tensor, frequency: Tensor) -> dict[str, Tensor]:
        return {"loss": functional.mse_loss(self.layers(wave)[:, 0], frequency)}


def make_waves(count: int, samples: int) -> dict[str, list[dict[str, Tensor]]]:
    frequencies = 1 + 2 * torch.rand(count)
    waves = torch.sin(frequencies[:, None] * torch.linspace(0, 3, samples)) + 0.05 * torch.randn(count, samples)
    rows = [{"wave": wave, "frequency": frequency} for wave, frequency in zip(waves, frequencies, strict=True)]
    return {"train": rows[count // 10 :], "eval": rows[: count // 10]}
