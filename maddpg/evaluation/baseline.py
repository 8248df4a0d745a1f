"""A player that takes a team's seats on the episodes that a policy has played."""

from collections.abc import Sequence
from typing import Any

from maddpg.acting.policy import Policy, seat
from maddpg.acting.policy_mapping import Player, Seats
from maddpg.acting.script import Rule
from maddpg.core.code import short_name
from maddpg.core.errors import hide
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import name_of
from maddpg.envs.teams import Score
from maddpg.evaluation.comparison import compare
from maddpg.evaluation.rollout import Episodes, Takeover


class Baseline:
    """It plays for `names`. A script may leave some to the policy, and be `shown` others."""

    def __init__(
        self,
        source: Any,
        player: Player,
        names: Sequence[str],
        layout: Layout,
        shown: Sequence[str] = (),
    ) -> None:
        self.player, self.names, self.rule = player, list(names), None
        self.name = hide(str(source))
        if isinstance(player, Policy):
            seat(player, names, layout)  # it must fit
        elif player is not None:
            self.rule = Rule(player, shown or names, layout, partial=True)
            name = name_of(source)
            self.name = short_name(name) if hide(name) == name else hide(name)

    @property
    def leaves_out(self) -> list[str]:
        return [name for name in self.names if self.rule and name in self.rule.left_out]

    @property
    def has_played(self) -> bool:
        return not self.rule or bool(self.rule.answered & {*self.names})

    def players(self, seats: Seats) -> dict[str, Any]:
        """The arguments of `Arena.episodes`, from the seats that the policy played in."""
        if self.rule is None:
            return {"seats": {**seats, **dict.fromkeys(self.names, self.player)}}
        return {"seats": seats, "takeover": Takeover(self.rule, self.names)}

    def beside(self, own: Episodes, theirs: Episodes, score: Score, paired: bool) -> dict[str, Any]:
        facts = {"name": self.name, "leaves_out": self.leaves_out, "paired": paired}
        return facts | compare(own, theirs, score)
