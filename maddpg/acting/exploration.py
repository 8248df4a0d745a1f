"""How one group of agents departs from its greedy actions while it learns."""

import numpy as np
import torch
from torch import Tensor

from maddpg.networks.actor import Actor
from maddpg.networks.frames import Frames
from maddpg.runs.config import AgentConfig


class Explorer:
    """Boxes get noise. Discrete actions are sampled (DQN: greedy), or random by epsilon."""

    def __init__(self, actor: Actor, config: AgentConfig, num_envs: int) -> None:
        self.actor, self.config = actor, config
        self.drift = torch.zeros(len(actor.agents), num_envs, actor.head.width, device=actor.device)

    def act(self, own: Frames, steps: int, episodes: int, generator: torch.Generator) -> Tensor:
        config, head = self.config, self.actor.head
        if steps < config.warmup_steps and config.random_warmup:
            return head.random(self.drift, own.masks, generator)
        logits = self.actor.logits(own)
        if config.algorithm == "dqn":
            actions = head.greedy(logits, own.masks)
        else:
            actions = head.sample(logits, own.masks, generator)
        if head.has_discrete and (epsilon := config.epsilon.value(steps, episodes)):
            draw = torch.rand((*logits.shape[:2], 1), generator=generator, device=logits.device)
            random = head.random(logits, own.masks, generator)
            actions = torch.where((draw < epsilon) & ~head.continuous, random, actions)
        if head.has_box:
            noise = torch.randn(logits.shape, generator=generator, device=logits.device)
            if config.noise.kind == "ou":
                noise = self.drift.mul_(1 - config.noise.theta).add_(
                    noise, alpha=config.noise.sigma
                )
            actions = head.perturb(actions, noise * config.noise.value(steps, episodes))
        return actions

    def start_episodes(self, copies: np.ndarray) -> None:
        if self.config.noise.kind == "ou":
            self.drift[:, copies] = 0
