"""An environment that brings about, at a chosen step, what can happen to a run."""

import os
import signal
import time

import numpy as np

from tests import probes


class Fragile(probes.Probe):
    """Episodes of uneven length. FAULT=kind:n strikes at each copy's n-th step."""

    steps_taken = 0

    def reset(self, seed=None, options=None):
        self.length = 3 + seed % 9
        return super().reset(seed)

    def step(self, actions):
        self.steps_taken += 1
        kind, _, when = os.environ.get("FAULT", ":0").partition(":")
        observations, rewards, *rest = super().step(actions)
        if kind == "random":
            observations["a"] = np.random.default_rng().random(3, np.float32)
        elif self.steps_taken == int(when):
            if kind == "raise":
                raise RuntimeError("the simulator broke")
            if kind == "exit":
                raise SystemExit(0)
            if kind == "hang":  # and has the process TRAINER told to stop
                os.kill(int(os.environ["TRAINER"]), signal.SIGTERM)
                time.sleep(20)
                raise RuntimeError("the call was never abandoned")
            if kind == "observation":
                observations["b"][1] = np.nan
            elif kind == "reward":
                rewards["b"] = np.inf
            elif kind == "loss":
                rewards["b"] = 1e30
            else:
                del os.environ["FAULT"]  # once, though every copy gets here
                os.kill(os.getpid(), signal.Signals[kind])
        return observations, rewards, *rest
