"""Parallel environments as Ray actors, for slow simulators on a cluster."""

import copy
import os
import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from maddpg.core.errors import EnvError, require
from maddpg.core.spaces.layout import Layout
from maddpg.envs.episodes import EpisodeLog, copy_of, splice
from maddpg.envs.protocol import Observation
from maddpg.envs.workers import CLOSE_SECONDS, Host, result_of

REPLACEMENTS = 3  # of one actor within one call. More means that the call itself kills it


class RemoteHost(Host):
    def __init__(self, folder: str, paths: list[str]) -> None:
        with suppress(OSError):  # a node may not share the trainer's disk
            os.chdir(folder)
        sys.path[:0] = paths

    def answer(self, message: tuple) -> tuple[str | None, Any]:
        # Ray lends arrays read-only, and an environment may change its actions in place.
        return super().answer(copy.deepcopy(message))


class RayWorker:
    """Keeps the seeds and actions of its unfinished episodes, to replay them on a new actor."""

    log: EpisodeLog

    def __init__(self, number: int) -> None:
        self.number, self.ray = number, require("ray", "ray")
        if not self.ray.is_initialized():
            _connect(self.ray)
        self.current: Observation | None = None
        self._setup: list[tuple] = []  # the messages that a replacement needs first
        self._start_actor()

    def send(self, message: Any) -> None:
        self._message, self._reply = message, self.actor.answer.remote(message)

    def receive(self) -> Any:
        for attempt in range(1 + REPLACEMENTS):
            with suppress(self.ray.exceptions.RayActorError):
                if attempt:
                    self._replace()
                return self._note(result_of(self.ray.get(self._reply), self.number))
        raise EnvError(f"Ray worker {self.number} died {1 + REPLACEMENTS} times in one call.")

    def hang_up(self) -> None:
        self._reply = self.actor.close.remote()

    def stop(self, seconds: float = CLOSE_SECONDS) -> None:
        self.ray.wait([self._reply], timeout=seconds)
        self.ray.kill(self.actor)

    def _start_actor(self) -> None:
        # Reserving no CPU: evaluation has actors too, and the two sets never run at once.
        remote = self.ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(RemoteHost)
        self.actor = remote.remote(os.getcwd(), sys.path)

    def _note(self, result: Any) -> Any:
        call, *arguments = self._message
        if call == "step":
            self.current = copy_of(result.observation)
            self.log.add(arguments[0], result.rewards)
        elif call == "reset":
            self.current = self.current or copy_of(result)
            splice(self.current, arguments[0], result)
            self.log.start(*arguments)
        elif call == "give_neighbours":
            self._setup.append(self._message)
        else:
            self._setup = [self._message]
            self.log = EpisodeLog(Layout.of(SimpleNamespace(**result)), arguments[0])
        return result

    def _replace(self) -> None:
        self.ray.kill(self.actor)
        self._start_actor()
        for message in self._setup:
            self._call(*message)
        if self.current is not None:
            going = ~self.current.over
            env: Any = SimpleNamespace(**{n: partial(self._call, n) for n in ("reset", "step")})
            if not self.log.replay(env, self.current)[going].all():
                fault = "did not replay" if self.log.kept[going].all() else "are too long to replay"
                raise EnvError(
                    f"Ray worker {self.number} was lost, and its episodes {fault} from their seeds "
                    "and actions. Resume the run, which starts them afresh."
                )
        self.send(self._message)

    def _call(self, *message: Any) -> Any:
        return result_of(self.ray.get(self.actor.answer.remote(message)), self.number)


def _connect(ray: Any) -> None:
    try:
        ray.init("auto", logging_level="error")  # which reads RAY_ADDRESS
    except (ConnectionError, ValueError) as error:
        raise EnvError(
            "env.workers_on=ray found no running Ray. Set RAY_ADDRESS to a cluster's address, or "
            "start one on this machine with `ray start --head`."
        ) from error
