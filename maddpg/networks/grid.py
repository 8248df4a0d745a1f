"""A small convolutional encoder for planes of features, which keeps their exact values."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.core.spaces.observations import ObservationCodec
from maddpg.networks.cnn import Cnn
from maddpg.networks.normalization import Standardizer, Statistics


class Grid(nn.Module):
    """Gives an agent's other features, standardised, and then a code for its planes."""

    def __init__(
        self, codec: ObservationCodec, sets: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.planes, every = [], np.arange(codec.features)  # each (channels, cells)
        for leaf in (leaf for leaf in codec.leaves if leaf.planes):
            columns = every[leaf.columns].reshape(leaf.shape)
            first = leaf.planes == leaf.shape and leaf.shape[0] != leaf.shape[1]
            columns = columns if first else columns.transpose(2, 0, 1)
            self.planes.append(columns.reshape(len(columns), -1))
        cells = np.concatenate([every[:0], *(columns.ravel() for columns in self.planes)])
        self._others = len(every) - len(cells)
        self._order = torch.from_numpy(np.append(np.setdiff1d(every, cells), cells))
        self.input = Standardizer(sets, 1, codec.features)
        self.cnn = Cnn(codec.planes, "grid", sets, generator, True) if codec.planes else None
        self.width = self._others + (self.cnn.width if self.cnn else 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Grid":
        """`to` moves the index as well. As a buffer, it would be stored with the weights."""
        self._order = fn(self._order)
        return super()._apply(fn, recurse)

    def forward(self, features: Tensor) -> Tensor:
        """(sets, B, features) -> (sets, B, width)."""
        x = self.input.forward(features).index_select(2, self._order)
        if self.cnn is None:
            return x
        return torch.cat([x[..., : self._others], self.cnn(x[..., self._others :])], -1)

    def measure(self, statistics: Statistics, columns: np.ndarray) -> None:
        """`columns` is (sets, agents, features). All cells of a plane share their statistics."""
        for index, own in enumerate(columns):
            mean, scale = statistics(own)
            for plane in (plane for planes in self.planes for plane in planes):
                mean[plane], scale[plane] = statistics(own[:, plane].reshape(-1, 1))
            for buffer, values in (self.input.mean, mean), (self.input.scale, scale):
                buffer[index :: len(columns)] = values
