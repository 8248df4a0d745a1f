"""Traffic signals on RESCO's road networks (Ault and Sharon, 2021), simulated by SUMO."""

import os
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import AgentSelector
from PIL import Image, ImageDraw

from maddpg.core.errors import MaddpgError, refuse_if, require, suggest
from maddpg.envs.adapters.older import refuse_options

NETWORKS = ("cologne1", "cologne3", "cologne8", "ingolstadt1", "ingolstadt7", "ingolstadt21")
TRIP_STATISTICS = "--device.tripinfo.probability 1"
NEAR, PICTURE = 50, 640  # metres before a stop line; pixels


class Signals(ParallelEnv):
    """At each step a junction picks its next green phase, and pays for the time lost before it.

    A seed delays each trip of the recorded hour by up to `jitter` seconds. With `fixed_time`, the
    network's own plan runs and actions are ignored.
    """

    metadata = {"name": "signals", "render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self,
        network: str = "cologne8",
        jitter: float = 120,
        fixed_time: bool = False,
        render_mode: str | None = None,
        step_seconds: int = 5,
        yellow_seconds: int = 2,
    ) -> None:
        refuse_if(not 0 < yellow_seconds < step_seconds, "yellow_seconds must be within a step.")
        if network not in NETWORKS:
            raise MaddpgError(f"There is no network '{network}'. {suggest(network, NETWORKS)}")
        os.environ.update(SUMO_HOME=require("sumo", "sumo").SUMO_HOME, LIBSUMO_AS_TRACI="1")
        sumo_rl = require("sumo_rl", "sumo")
        sumo_rl.environment.env.agent_selector = AgentSelector  # PettingZoo has renamed it
        self.render_mode = render_mode
        warnings.filterwarnings("ignore", "The base environment `sumo_rl")
        self._roads = getattr(sumo_rl, network)(
            delta_time=step_seconds,
            yellow_time=yellow_seconds,
            sumo_warnings=False,
            add_system_info=False,
            add_per_agent_info=False,
            additional_sumo_cmd=f"{TRIP_STATISTICS} --random-depart-offset {float(jitter)}",
        ).unwrapped.env
        signals, self._fixed_time = self._roads.traffic_signals, fixed_time
        self.possible_agents = list(signals)
        self.action_spaces = {name: own.action_space for name, own in signals.items()}
        self.observation_spaces = {
            name: spaces.Dict(
                phase=own.action_space,
                pressure=spaces.Box(-np.inf, np.inf, (own.num_green_phases,)),
                lanes=spaces.Box(0, np.inf, (len(own.lanes), 3)),  # cars: all, near, halting
            )
            for name, own in signals.items()
        }
        self._greens = {name: [p.state for p in own.green_phases] for name, own in signals.items()}

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        refuse_options(options, "SUMO")
        roads = self._roads
        roads.fixed_ts = self._fixed_time
        roads.reset(seed=seed)
        self.agents, self._sumo = list(self.possible_agents), roads.sumo
        self._served = {name: self._links_by_phase(name) for name in self.agents}
        return self._observe()

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        roads, names = self._roads, self.possible_agents
        if self._fixed_time:
            self._sumo.simulationStep(roads.sim_step + roads.delta_time)
        else:
            roads._apply_actions(actions)
            # sumo-rl waits for an exact second, and hangs if another instance makes it miss that.
            for _ in range(roads.delta_time):
                self._sumo.simulationStep()
                for signal in roads.traffic_signals.values():
                    signal.update()
        observations, infos = self._observe()
        rewards = {name: -roads.delta_time * self._slowness(name) for name in names}
        if over := roads.sim_step >= roads.sim_max_time:
            self.agents, metrics = [], self._metrics()
            infos = {name: info | {"metrics": metrics} for name, info in infos.items()}
        return observations, rewards, dict.fromkeys(names, False), dict.fromkeys(names, over), infos

    def render(self) -> np.ndarray:
        sumo = self._sumo
        low, high = np.array(sumo.simulation.getNetBoundary())
        scale = (PICTURE - 20) / (high - low).max()
        width, height = ((high - low) * scale + 20).astype(int)
        draw = ImageDraw.Draw(picture := Image.new("RGB", (width, height), "white"))

        def at(point: Any) -> tuple[float, float]:
            x, y = 10 + (np.array(point) - low) * scale
            return x, height - y

        for lane in sumo.lane.getIDList():
            draw.line([*map(at, sumo.lane.getShape(lane))], "silver", 2)
        for own in self._roads.traffic_signals.values():
            ends = [sumo.lane.getShape(lane)[-1] for lane in own.lanes]
            draw.circle(at(np.mean(ends, 0)), 9, outline="black", width=2)
        for car in sumo.vehicle.getIDList():
            colour = "red" if sumo.vehicle.getSpeed(car) < 0.1 else "royalblue"
            draw.circle(at(sumo.vehicle.getPosition(car)), 2.5, colour)
        return np.asarray(picture)

    def close(self) -> None:
        self._roads.close()

    def _links_by_phase(self, name: str) -> list[list[tuple[str, str]]]:
        """The lanes from and to which each green phase lets cars go."""
        links = self._sumo.trafficlight.getControlledLinks(name)
        return [
            [
                link[0][:2]
                for link, light in zip(links, state, strict=True)
                if link and light in "Gg"
            ]
            for state in self._greens[name]
        ]

    def _observe(self) -> tuple[dict, dict]:
        lane, position = self._sumo.lane, self._sumo.vehicle.getLanePosition
        observations, infos = {}, {}
        for name, own in self._roads.traffic_signals.items():
            halting = {key: lane.getLastStepHaltingNumber(key) for key in own.lanes_length}
            counts = []
            for key in own.lanes:
                cars, edge = lane.getLastStepVehicleIDs(key), own.lanes_length[key] - NEAR
                counts.append((len(cars), sum(position(car) > edge for car in cars), halting[key]))
            pressure = [
                sum(halting[a] - halting[b] for a, b in links) for links in self._served[name]
            ]
            observations[name] = {
                "phase": own.green_phase,
                "pressure": np.array(pressure, np.float32),
                "lanes": np.array(counts, np.float32),
            }
            free = own.time_since_last_phase_change >= own.yellow_time + own.min_green
            infos[name] = {"action_mask": (np.arange(len(pressure)) == own.green_phase) | free}
        return observations, infos

    def _slowness(self, name: str) -> float:
        """The seconds that the cars before a junction lose in each second."""
        lane = self._sumo.lane
        return sum(
            lane.getLastStepVehicleNumber(key)
            * max(1 - lane.getLastStepMeanSpeed(key) / lane.getMaxSpeed(key), 0)
            for key in self._roads.traffic_signals[name].lanes
        )

    def _metrics(self) -> dict[str, float]:
        """Cars on the road and cars that wait to enter count too, or a jam would look good."""
        simulation, vehicle = self._sumo.simulation, self._sumo.vehicle
        arrived, *means = (
            float(simulation.getParameter("", f"device.tripinfo.vehicleTripStatistics.{key}"))
            for key in ("count", "timeLoss", "departDelay")
        )
        delays = [
            vehicle.getTimeLoss(car) + vehicle.getDepartDelay(car) for car in vehicle.getIDList()
        ]
        delays += map(vehicle.getDepartDelay, simulation.getPendingVehicles())
        total = arrived * sum(means) + sum(delays)
        return {"delay": total / max(arrived + len(delays), 1), "arrived": arrived}


def max_pressure(observations: dict, infos: dict) -> dict:
    """Varaiya (2013): the phase that serves the longest queues, less those that it feeds."""
    actions = {}
    for name, seen in observations.items():
        stays = np.arange(len(seen["pressure"])) == seen["phase"]
        priority = np.where(infos[name]["action_mask"], seen["pressure"] + stays / 2, -np.inf)
        actions[name] = int(priority.argmax())
    return actions
