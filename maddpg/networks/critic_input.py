"""What a team's critics see of the joint observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.spaces.entities import blocks_of
from maddpg.core.spaces.layout import Layout
from maddpg.networks.actor import Architecture
from maddpg.networks.cnn import Cnn
from maddpg.networks.entities import Entities
from maddpg.networks.grid import Grid
from maddpg.networks.gru import Gru
from maddpg.networks.linear import linear
from maddpg.networks.network import Network, uniform
from maddpg.networks.normalization import Standardizer, Statistics
from maddpg.networks.observations import Columns, History, Observations, Place

IMAGE_CODE = 64  # numbers that stand for one agent's images


class ImageEncoder(Network):
    """A code for the images of each agent in one group. A team's critics all train it."""

    def __init__(
        self,
        layout: Layout,
        names: Sequence[str],
        kind: str,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.place = Place(layout, names, device)
        self.cnn = Cnn(layout[names[0]].observation.images, kind, 1, generator)
        self.weight = uniform((1, self.cnn.width, IMAGE_CODE), self.cnn.width**-0.5, generator)
        self.bias = nn.Parameter(torch.zeros(1, 1, IMAGE_CODE))
        self.pack(1, device)

    def forward(self, joint: Tensor) -> Tensor:
        """(B, joint pixels) -> (B, agents * IMAGE_CODE)."""
        pixels = self.place.pixels.take(joint).transpose(0, 1).flatten(0, 1)
        code = linear(self.cnn(pixels[None]), self.weight, self.bias)
        return F.layer_norm(code, (IMAGE_CODE,)).reshape(len(joint), -1)


class EntityEncoder(Network):
    """A code that stands for the features of each agent in one group."""

    def __init__(
        self,
        view: "CriticInput",
        names: Sequence[str],
        plan: Architecture,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.place = Place(view.layout, names, view.device)
        codec, blocks = view.layout[names[0]].observation, blocks_of(names[0], plan.entities)
        self.entities: Entities | Grid = (
            Grid(codec, 1, generator)
            if plan.encoder == "grid"
            else Entities(codec, blocks, 1, plan.entity_width, plan.nearest, generator)
        )
        self.pack(1, view.device)

    def forward(self, joint: Tensor) -> Tensor:
        """(B, joint features) -> (B, agents * width)."""
        features = self.place.features.take(joint).transpose(0, 1).flatten(0, 1)
        return self.entities(features[None]).reshape(len(joint), -1)


class MemoryEncoder(Network):
    """What each agent in one group has seen so far. A team's critics all train it."""

    def __init__(
        self, view: "CriticInput", names: Sequence[str], size: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.place = Place(view.layout, names, view.device)
        self.inputs = Columns(np.stack([view.columns[name] for name in names]), view.device)
        self.gru = Gru(1, self.inputs.shape[1], size, generator)
        self.pack(1, view.device)

    def forward(self, rows: Tensor, history: History) -> Tensor:
        """(T * S, W) -> (B, agents * size)."""
        own, x = self.place.own(history.steps), self.inputs.take(rows)
        memories = self.gru.unroll(x, own.acting, history.sequences, vacant=own.vacant)
        return memories.index_select(1, history.at).transpose(0, 1).flatten(1)


class CriticInput(nn.Module):
    """One row of standardised features and state, then codes for the images and the memories of
    those in `seen`. Codes for their entities or planes come in place of all features.

    `plan` is the actors'. Without `with_actions`, its critics value observations alone.
    """

    merges_copies = False  # a feature that k agents all observe is divided by k

    def __init__(
        self,
        layout: Layout,
        seen: Sequence[str],
        state_width: int,
        plan: Architecture,
        with_actions: bool,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.layout, self.seen, self.device = layout, list(seen), device
        self.normalize, self.with_actions = plan.normalize, with_actions
        flat = plan.encoder not in ("entities", "grid")
        self.width = layout.width("features") * flat + state_width
        self.standardizer = Standardizer(self.width).to(device)
        self.state_columns = np.arange(self.width - state_width, self.width)
        self.columns = {
            name: layout.columns("features", [name])[: None if flat else 0] for name in layout.names
        }
        self.entities: dict[str, EntityEncoder] = {}  # by the first agent of each group
        for names in () if flat else layout.groups(seen):
            self.entities[names[0]] = EntityEncoder(self, names, plan, generator)
            self._add_codes(names, self.entities[names[0]].entities.width)
        self.entity_columns = dict(self.columns)
        self.images: dict[str, ImageEncoder] = {}
        for names in layout.groups(name for name in seen if layout[name].observation.images):
            self.images[names[0]] = ImageEncoder(layout, names, plan.encoder, generator, device)
            self._add_codes(names, IMAGE_CODE)
        self.memories: dict[str, MemoryEncoder] = {}
        for names in layout.groups(seen) if plan.memory else ():
            self.memories[names[0]] = MemoryEncoder(self, names, plan.memory, generator)
            self._add_codes(names, plan.memory)
        self.encoders = nn.ModuleList(self.networks.values())

    @property
    def networks(self) -> dict[str, Network]:
        kinds: dict[str, Any] = {
            "entities": self.entities,
            "image_encoder": self.images,
            "memory": self.memories,
        }
        return {f"{k}/{name}": net for k, each in kinds.items() for name, net in each.items()}

    def forward(self, joint: Observations) -> Tensor:
        history = joint.history if self.memories else None
        rows = joint if history is None else history.steps
        x = rows.features[:, :0] if self.entities else rows.features
        if rows.state is not None and len(self.state_columns):
            x = torch.cat([x, rows.state], 1)
        if self.normalize:
            x = self.standardizer.forward(x)
        if self.entities or self.images:
            codes = [encoder(rows.features) for encoder in self.entities.values()]
            x = torch.cat([x, *codes, *(each(rows.pixels) for each in self.images.values())], 1)
        if history is None:
            return x
        memories = (encoder(x, history) for encoder in self.memories.values())
        return torch.cat([x.index_select(0, history.at), *memories], 1)

    def measure(self, statistics: Statistics, everyone: Layout, pooled: bool) -> None:
        """Set the standardisers. Shared critics need each group's statistics `pooled`.

        By an agent's own statistics, a feature that tells it from the others would always be 0.
        """
        mean, scale = self.standardizer.mean, self.standardizer.scale
        state = everyone.width("features") + np.arange(len(self.state_columns))
        last = self.state_columns
        mean[last], scale[last] = (x.to(self.device) for x in statistics(state[None]))
        for encoder in self.entities.values():
            names = encoder.place.names
            each = everyone.columns("features", names).reshape(1, len(names), -1)
            encoder.entities.measure(statistics, each)
        if self.entities:
            return
        for group in everyone.groups(everyone.names) if pooled else [everyone.names]:
            columns = everyone.columns("features", group).reshape(len(group) if pooled else 1, -1)
            kept = [name for name in group if name in self.layout.index]
            own = self.layout.columns("features", kept).reshape(len(kept) if pooled else 1, -1)
            mean[own], scale[own] = (x.to(self.device) for x in statistics(columns))
        if self.merges_copies and not pooled:
            # Otherwise it would be learned k times as fast as the actions, and drown them.
            moments = torch.complex(mean, scale).cpu().numpy()
            _, kinds, copies = np.unique(moments, return_inverse=True, return_counts=True)
            scale /= torch.from_numpy(copies[kinds]).to(self.device)

    def observation_columns(self, names: Sequence[str]) -> np.ndarray:
        """The columns of these agents, one after another, then those of the state."""
        return np.concatenate([*(self.columns[name] for name in names), self.state_columns])

    def action_columns(self, names: Sequence[str]) -> np.ndarray:
        return self.layout.columns("actions", names)[: None if self.with_actions else 0]

    def _add_codes(self, names: Sequence[str], size: int) -> None:
        for name in names:
            self.columns[name] = np.append(self.columns[name], self.width + np.arange(size))
            self.width += size
