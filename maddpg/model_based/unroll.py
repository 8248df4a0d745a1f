"""Playing real windows again through the model, with the actors as they are now.

Each real step's residual is added back, so the weather and all other chance are those that
happened. The model gives only the change that other actions make (Heess et al., 2015).
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.data.replay import Replay
from maddpg.data.returns import ReturnRule
from maddpg.learning.context import join
from maddpg.model_based.dynamics import Dynamics, Outcomes, Rows
from maddpg.model_based.regressor import MEMBERS
from maddpg.model_based.support import Range
from maddpg.model_based.windows import Windows, read_steps
from maddpg.networks.linear import regroup
from maddpg.networks.observations import Observations


def team_actions(actors: nn.Module, features: Tensor, played: Tensor) -> Tensor:
    """(N, B, A) for the joint `features`. Those who do not learn act as they `played`."""
    width, own = played.shape[2], [x.tanh() for x in actors(Observations(features)).logits]
    own = [x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in own]
    others = played[sum(map(len, own)) :]
    return join([*own, others] if len(others) else own)


class Unrolled:
    """B windows of T steps, an equal share for each member of the model.

    Tensors are (T, N, B, ...) by time, or (N, R, ...) in the model's order of rows.
    """

    def __init__(self, model: Dynamics, replay: Replay, windows: Windows, rule: ReturnRule) -> None:
        self.model, self.length = model, len(windows.rows)
        self.rows = windows.rows.reshape(self.length, MEMBERS, -1).swapaxes(0, 1).ravel()
        self.steps = model.filled(read_steps(replay, self.rows, rule))
        self.counts = replay.send(windows.real.astype("f4"))[:, None]  # (T, 1, B)
        self.real, self.moving = model.read(self.steps), model.moving
        self.acting = self.by_time(self.real.acting)[0]
        self._columns = model.features.gather(1, self.moving).clamp(min=0).flatten()
        self._std = model.of_moving(model.std)
        with torch.no_grad():
            self._layers = model.layers()
            self._code, self._change, _, self._outcome_code = model.encode(self.real, *self._layers)

    def by_time(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (MEMBERS, self.length, -1)).movedim(2, 0).flatten(2, 3)

    def by_row(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (MEMBERS, -1)).movedim(0, 2).flatten(1, 3)

    def play(self, actors: nn.Module, noise: Tensor, known: Range) -> None:
        """With (T, N, B, A) `noise` on the actions. A return's gradient by it is that by them."""
        model, transition, acts = self.model, self._layers[0], self.acting[..., None]
        played, change = self.by_time(self.real.actions), self.by_time(self._change)
        after = self.by_time(model.of_moving(self.real.next_features))
        floor = (model.of_moving(known.floor) - after).clamp(max=0)
        ceiling = (model.of_moving(known.ceiling) - after).clamp(min=0)
        size = model.of_moving(model.change_std * model.controlled) * acts
        codes = self._code.unflatten(1, (self.length, -1)).unbind(1)
        weights = transition.weights_of(self._changed_inputs).detach()

        # A shift is the imagined controlled features less the real ones.
        shift, seen, inputs, expected, shifts = torch.zeros_like(after[0]), [], [], [], []
        real_features = self.by_time(self.steps.features[None])[:, 0]
        for time, nudge in enumerate(noise.unbind()):
            seen.append(self._shifted(real_features[time], shift))
            difference = team_actions(actors, seen[-1], played[time]) - played[time]
            inputs.append(torch.cat([shift, torch.addcmul(nudge, difference, acts)], 2))
            code = torch.baddbmm(codes[time], regroup(inputs[-1], len(weights)), weights)
            expected.append(shift := shift.addcmul(transition.finish(code) - change[time], size))
            # The model's slope already allows for a wall, so the gradient passes through it.
            shift = shift + (shift.detach().clamp(floor[time], ceiling[time]) - shift.detach())
            shifts.append(shift)
        self.features = torch.stack(seen)  # (T, B, joint width)
        self.shifts = torch.stack(shifts)
        self._inputs = self.by_row(torch.stack(inputs))
        self._expected = self.by_row(torch.stack(expected))

    @cached_property
    def imagined(self) -> Rows:
        real, moving = self.real, self.moving[:, None]
        shift, difference = self._inputs.tensor_split([moving.shape[2]], 2)
        places = moving.expand_as(shift)
        return real._replace(
            features=real.features.scatter_add(2, places, shift),
            actions=real.actions + difference,
            next_features=real.next_features.scatter_add(2, places, self.by_row(self.shifts)),
        )

    def outcomes(self) -> Outcomes:
        """By time. The costs have their residuals added back, since their level matters."""
        model, outcome, code = self.model, self._layers[1], self._outcome_code
        following = self.moving + model.features.shape[1] + model.actions.shape[1]
        weights = outcome.weights_of(torch.cat([self._changed_inputs, following], 1)).detach()
        changes = regroup(torch.cat([self._inputs, self._expected], 2), len(code))
        found = model.outcomes(outcome.finish(code.baddbmm(changes, weights)), self.real.acting)
        if len(found.costs):
            with torch.no_grad():
                missed = self.real.costs - model.outcomes(outcome.finish(code), self.real.acting)[1]
            found = found._replace(costs=found.costs + missed.nan_to_num())
        return Outcomes(*map(self.by_time, found))

    def last_features(self) -> Tensor:
        """(B, joint width): where each window ends."""
        last = self.counts.sum(0, keepdim=True).long()[..., None] - 1
        real = self.by_time(self.steps.next_features[None])[-1, 0]
        ended = self.by_time(self.real.ends)[-1, ..., None]  # its next features are not known
        return self._shifted(real, self.shifts.take_along_dim(last, 0)[0] * (1 - ended))

    @property
    def _changed_inputs(self) -> Tensor:
        agents, width = self.model.actions.shape
        actions = self.model.features.shape[1] + torch.arange(width, device=self.moving.device)
        return torch.cat([self.moving, actions.expand(agents, -1)], 1)

    def _shifted(self, features: Tensor, shift: Tensor) -> Tensor:
        return features.index_add(1, self._columns, (shift * self._std).transpose(0, 1).flatten(1))
