"""What a team's critics see of the joint observation."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maddpg.core.spaces.layout import Layout
from maddpg.networks.actor import standardize
from maddpg.networks.cnn import Cnn
from maddpg.networks.frames import Frames, Place
from maddpg.networks.linear import linear
from maddpg.networks.weights import Params, Weights, uniform

IMAGE_CODE = 64  # numbers that stand for one agent's images


class CriticView:
    """One row of standardised features and state, then a code for the images of those in `seen`.

    Each group has one image encoder, which all of the team's critics train and use.
    """

    def __init__(
        self,
        layout: Layout,
        seen: Sequence[str],
        state_width: int,
        encoder: str,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self.layout, self.seen, self.device = layout, list(seen), device
        width = layout.width("features") + state_width
        self.mean, self.scale = torch.zeros(width, device=device), torch.ones(width, device=device)
        self.state_columns = np.arange(layout.width("features"), width)
        self.action_owners = torch.from_numpy(layout.owners("actions")).to(device)
        self.columns = {name: layout.columns("features", [name]) for name in layout.names}
        self.encoders: list[tuple[Place, Cnn]] = []
        self.weights: list[Weights] = []
        for names in layout.groups(name for name in seen if layout[name].observation.images):
            cnn = Cnn(layout[names[0]].observation.images, encoder)
            initial = cnn.initial(1, generator) | {
                "code.weight": uniform((1, cnn.width, IMAGE_CODE), cnn.width**-0.5, generator),
                "code.bias": torch.zeros(1, 1, IMAGE_CODE),
            }
            self.encoders.append((Place(layout, names, device), cnn))
            self.weights.append(Weights(initial, device))
            for name in names:
                self.columns[name] = np.append(self.columns[name], width + np.arange(IMAGE_CODE))
                width += IMAGE_CODE

    def __call__(self, frames: Frames, params: Sequence[Params], normalize: bool) -> Tensor:
        x = frames.features
        if frames.state is not None and len(self.state_columns):
            x = torch.cat([x, frames.state], 1)
        if normalize:
            x = standardize(x, self.mean, self.scale)
        for (place, cnn), own in zip(self.encoders, params, strict=True):
            assert frames.pixels is not None
            pixels = place.pixels.take(frames.pixels).transpose(0, 1).flatten(0, 1)
            code = linear(cnn(own, pixels[None]), own["code.weight"], own["code.bias"])
            x = torch.cat([x, F.layer_norm(code, (IMAGE_CODE,)).reshape(len(x), -1)], 1)
        return x

    def observation_columns(self, names: Sequence[str]) -> np.ndarray:
        """The columns of these agents, one after another, then those of the state."""
        return np.concatenate([*(self.columns[name] for name in names), self.state_columns])
