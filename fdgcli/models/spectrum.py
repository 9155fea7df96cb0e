"""The orthonormal `rfft2` of a small feature map and its inverse, as two real matrix products each.

At these widths that beats the FFT, needs no transposes, is the same on every device, compiles and exports.
A spectrum is float32 (B, 2, H, W // 2 + 1, C): real parts, then imaginary. Its rows are centred, as after
`fftshift`, which makes the low band one slice.
"""

import numpy as np
import torch
from torch import Tensor, nn

from fdg_kernels.torch_ops import without_autocast


class Fourier(nn.Module):
    across: Tensor
    down: Tensor
    back: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width
        columns = np.arange(width // 2 + 1)
        across = np.exp(-2j * np.pi * np.outer(columns, np.arange(width)) / width) / width**0.5
        down = np.exp(-2j * np.pi * np.outer(np.arange(height) - height // 2, np.arange(height)) / height) / height**0.5
        real_across = np.concatenate([across.real, across.imag])
        # Its input interleaves the real and imaginary part of each row.
        real_down = np.concatenate([np.stack([down.real, -down.imag], 2), np.stack([down.imag, down.real], 2)])
        # Each column that is not its own mirror stands for two.
        back = real_across.T * np.tile(np.where(2 * columns % width == 0, 1, 2), 2)
        for name, matrix in {"across": real_across, "down": real_down.reshape(2 * height, -1), "back": back}.items():
            self.register_buffer(name, torch.tensor(matrix, dtype=torch.float32).contiguous(), persistent=False)

    def forward(self, grid: Tensor) -> Tensor:
        """(B, H, W, C) to its spectrum."""
        channels, columns = grid.shape[3], self.width // 2 + 1
        rows = _left_multiply(self.across, grid.float().reshape(-1, self.width, channels))
        spectrum = _left_multiply(self.down, rows.view(-1, 2 * self.height, columns * channels))
        return spectrum.view(-1, 2, self.height, columns, channels)

    def inverse(self, spectrum: Tensor) -> Tensor:
        *_, columns, channels = spectrum.shape
        rows = _left_multiply(self.down.T, spectrum.reshape(-1, 2 * self.height, columns * channels))
        grid = _left_multiply(self.back, rows.view(-1, 2 * columns, channels))
        return grid.view(-1, self.height, self.width, channels)


def _left_multiply(matrix: Tensor, batch: Tensor) -> Tensor:
    with without_autocast(batch):
        return torch.bmm(matrix.float().expand(batch.shape[0], -1, -1), batch)
