"""Public tasks with what others have published, and probes of teams. None has a tuned setting."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from maddpg.acting.script import Script
from maddpg.benchmark.teams import Fleet, Relay

Record = Mapping[str, Any]  # a validation, as in metrics.jsonl


class Family(NamedTuple):
    """Tasks that share a figure, and the source of their published marks."""

    name: str
    figure: str  # its definition
    source: str
    terms: str  # how ours differ
    episodes: int  # fresh ones, for the final figure
    settings: dict[str, Any] = {}
    read: Callable[[Record], float] = itemgetter("eval_score")
    sign: int = 1  # -1 if less is better
    optimum: Script | None = None  # if given, a final figure is a share of its score


class Task(NamedTuple):
    family: Family
    env: str
    kwargs: dict[str, Any]
    agent: str
    steps: int
    published: tuple[float, str] | None = None  # the mark, and who reached it when
    target: float | None = None  # for every seed
    median: float | None = None  # a further target, for the median over seeds
    seconds: float | None = None  # a budget that may end the run sooner
    keys: dict[str, Any] = {}  # those under test
    scored_on: dict[str, Any] = {}  # changes to the `env` settings, for the final figure

    @property
    def settings(self) -> dict[str, Any]:
        kwargs = {f"env.kwargs.{key}": value for key, value in self.kwargs.items()}
        budget = {"train.steps": self.steps, "train.max_seconds": self.seconds}
        given = {key: value for key, value in budget.items() if value is not None}
        return {"env.id": self.env} | kwargs | self.family.settings | self.keys | given


MUJOCO = Family(
    "MaMuJoCo",
    "return, which all agents share",
    "the best of HARL's algorithms, read from its plots",
    "Every agent sees the whole state, as there. Their bodies are MuJoCo's v2, and ours v5",
    episodes=20,
    settings={"env.kwargs.full_state": True},
)
FORAGING = Family(
    "Foraging",
    "return, summed over agents",
    "Papoudakis et al. (2021) for 8x8, not checked against the paper; for 15x15, EPyMARL as "
    "Mava's authors ran it again, read from their plots",
    "Episodes have 50 steps, as there. Ours are the v3 tasks",
    episodes=200,
    settings={"env.score": "sum"},
)
RWARE = Family(
    "RWARE",
    "return, summed over agents",
    "EPyMARL as Mava's authors ran it again, read from their plots",
    "Episodes have 500 steps, as there. Ours are the v2 tasks",
    episodes=32,
    settings={"env.score": "sum"},
)
VMAS = Family(
    "VMAS",
    "reward a step, mean over agents",
    "TorchRL's multi-agent examples, read from their plots. Their MADDPG has 0.43, 0.07 and 0.88",
    "There are 3 agents and at most 100 steps, as there. We divide the episodes' returns by their "
    "steps, and play without exploration",
    episodes=256,
    settings={"env.kwargs.n_agents": 3, "env.kwargs.max_steps": 100},
    read=lambda record: record["eval_score"] / record["eval_length"],
)
SIGNALS = Family(
    "Cologne",
    "seconds of delay a trip",
    "RESCO's result files, which have 21.9 s for a greedy rule and 63.8 s for fixed time",
    "There is a decision every 10 s and 3 s of yellow, in seconds 25,200 to 28,800, as there. "
    "The observations, rewards and SUMO's version are ours, and unfinished trips count too. "
    "Fixed time has about 49 s here",
    episodes=6,
    settings={"env.score": "sum"},
    read=itemgetter("eval/delay"),
    sign=-1,
)
WALKERS = Family("Multiwalker", "return, mean over agents", "none", "It has no target", episodes=32)
PROBES = Family(
    "Relay and Swerve",
    "return, mean over agents",
    "none",
    "They are ours, and Swerve is the HAPPO paper's game. Relay's best is 1, or 0.85 with a fifth "
    "of the messages lost, and chance is 0.25. Swerve's best is 2",
    episodes=1000,
)
FLEET = Family(
    "Fleet",
    "return, summed over vans",
    "none",
    "It is ours. The final figure is a share of the optimum's return on the same episodes",
    episodes=32,
    optimum=Fleet.optimum,
)

K, M = 1000, 1_000_000
RESCO = {"step_seconds": 10, "yellow_seconds": 3, "jitter": 0}
OURS, TALK = "maddpg.benchmark.teams", {"agent.communication": "attention"}
NEAR, LOSS = {"neighbour_range": 1.0}, 0.2


def _relay(target: float | None, keys: dict[str, Any]) -> Task:
    return Task(PROBES, f"{OURS}:Relay", {}, "maddpg", 40 * K, None, target, keys=keys)


def _fleet(target: float, scored_on: dict[str, Any]) -> Task:
    task = Task(FLEET, f"{OURS}:Fleet", {}, "maddpg", 20 * K, None, target)
    return task._replace(keys={"env.max_agents": 8}, scored_on=scored_on)


def _robot(name: str, split: str, steps: int, published: float, *targets: Any) -> Task:
    mark = published, "HARL, 1M"
    return Task(MUJOCO, f"mamujoco/{name}", {"agent_conf": split}, "maddpg", steps, mark, *targets)


# fmt: off
TASKS = {
    "ant": _robot("Ant", "4x2", 300 * K, 2600, 2600, 3500),
    "half_cheetah": _robot("HalfCheetah", "2x3", 150 * K, 4300, 5000, 7000),
    "walker": _robot("Walker2d", "2x3", 150 * K, 2200, 2800),
    "hopper": _robot("Hopper", "3x1", 150 * K, 2400, 2500),
    "foraging_8x8": Task(
        FORAGING, "Foraging-8x8-2p-2f-coop-v3", {}, "maddpg", 500 * K, (0.46, "MADDPG, 2M"), 0.9),
    "foraging_15x15": Task(
        FORAGING, "Foraging-15x15-4p-3f-v3", {}, "mappo", 5 * M, (0.9, "MAPPO, 20M"), 0.9),
    "rware_2": Task(RWARE, "rware-tiny-2ag-v2", {}, "mappo", 2 * M, (17.3, "MAPPO, 20M"), 17.3),
    "rware_4": Task(RWARE, "rware-tiny-4ag-v2", {}, "mappo", 5 * M, (42, "MAPPO, 20M"), 42),
    "balance": Task(VMAS, "vmas/balance", {}, "maddpg", 3 * M, (0.46, "MAPPO, 30M"), 0.46),
    "navigation": Task(VMAS, "vmas/navigation", {}, "maddpg", 3 * M, (0.078, "MAPPO, 30M"), 0.078),
    "sampling": Task(VMAS, "vmas/sampling", {}, "maddpg", 3 * M, (0.92, "MAPPO, 30M"), 0.92),
    "cologne": Task(
        SIGNALS, "sumo/cologne8", RESCO, "maddpg", 100 * M, (21.6, "IPPO"), 20, seconds=900),
    "multiwalker": Task(WALKERS, "sisl/multiwalker", {}, "maddpg", 200 * K),
    "relay_silent": _relay(None, {}),
    "relay": _relay(0.9, TALK),
    "relay_lossy": _relay(round(0.9 * Relay.best(LOSS), 3), TALK | {"agent.message_loss": LOSS}),
    "sampling_silent": Task(VMAS, "vmas/sampling", NEAR, "maddpg", M),
    "sampling_talking": Task(VMAS, "vmas/sampling", NEAR, "maddpg", M, keys=TALK),
    "fleet": _fleet(0.9, {}),
    "fleet_32": _fleet(0.85, {"max_agents": 32, "kwargs": {"fewest": 32, "most": 32}}),
    "swerve": Task(PROBES, f"{OURS}:Swerve", {}, "happo", 20 * K, None, 2),
    "walker_6": _robot("Walker2d", "6x1", 300 * K, 2300, 2300)._replace(agent="hatd3"),
    "foraging_mappo": Task(FORAGING, "Foraging-15x15-4p-3f-v3", {}, "mappo", 2 * M),
    "foraging_mat": Task(FORAGING, "Foraging-15x15-4p-3f-v3", {}, "mat", 2 * M),
}
# fmt: on
