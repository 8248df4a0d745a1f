"""MADDPG written the plain way, one module and one optimiser per agent, to hold ours to."""

import copy

import torch
from torch import nn


def sequential(params, index, norm):
    """The network that set `index` of stacked `params` stands for. Actions join its input."""
    layers, depth = [], sum(name.startswith("body.layers") for name in params) // 2
    for number in range(depth):
        weight = params[f"body.layers.{number}.weight"][index]
        if number == 0 and "action_weight" in params:
            weight = torch.cat([weight, params["action_weight"][index]])
        layer = nn.Linear(*weight.shape)
        layer.weight.data, layer.bias.data = (
            weight.T.clone(),
            params[f"body.layers.{number}.bias"][index, 0].clone(),
        )
        layers.append(layer)
        prefix = f"body.later_norms.{number - 1}" if number else "body.norm"
        if number < {"layer": 1, "layers": depth - 1}.get(norm, 0):
            layers.append(nn.LayerNorm(weight.shape[1]))
            layers[-1].weight.data = params[f"{prefix}.weight"][index, 0].clone()
            layers[-1].bias.data = params[f"{prefix}.bias"][index, 0].clone()
        layers.append(nn.ReLU())
    return nn.Sequential(*layers[:-1])


def unstack(stacks, names, norm):
    """One network for each agent; with shared weights or heads, the same one."""
    networks = {}
    for params, group in zip(stacks, names, strict=True):
        sets = [sequential(params, i, norm) for i in range(len(params["body.layers.0.bias"]))]
        networks |= {n: sets[i % len(sets)] for i, n in enumerate(group)}
    return networks


class PlainMaddpg:
    def __init__(self, learner):
        self.config, self.layout = config, _ = learner.settings, learner.context.layout
        self.groups = [group.names for group in learner.agent_groups.groups]
        self.actors = unstack([a.state() for a in learner.actors], self.groups, config.actor_norm)
        self.critics = [
            unstack([c.state() for c in twin], self.groups, config.critic_norm)
            for twin in zip(*learner.nets.critic.each, strict=True)
        ]
        self.target_actors, self.target_critics = copy.deepcopy((self.actors, self.critics))
        betas = 0.9, 0.99
        self.optimizers = {
            net: torch.optim.Adam(net.parameters(), config.actor_lr, betas)
            for net in self.actors.values()
        }
        for twin in self.critics:
            for net in twin.values():
                self.optimizers[net] = torch.optim.Adam(
                    net.parameters(), config.critic_lr, betas, weight_decay=config.weight_decay
                )

    def split(self, kind, joint):
        return {name: joint[:, self.layout.span(kind, name)] for name in self.layout.names}

    def q(self, critic, name, observations, actions):
        seen, group = self.layout.names, next(group for group in self.groups if name in group)
        if self.config.critic_scope == "own":
            seen = [name]
        elif self.config.share_parameters:
            seen = sorted(seen, key=lambda other: (other != name, other not in group))
        values = critic(
            torch.cat([*(observations[n] for n in seen), *(actions[n] for n in seen)], 1)
        )
        return values[:, group.index(name) if values.shape[1] > 1 else 0]

    def step(self, networks, clipped):
        by_norm = self.config.grad_clip_by == "norm"
        clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
        for net in networks:
            self.gradients[net] = [p.grad.clone() for p in net.parameters()]
            if clipped:
                clip(net.parameters(), self.config.grad_clip)
            self.optimizers[net].step()

    def update(self, batch):
        """Returns the losses. The gradients, before clipping, stay in `self.gradients`."""
        config, losses, self.gradients = self.config, {}, {}
        before, after = (
            self.split("features", f.features)
            for f in (batch.observations, batch.next_observations)
        )
        actions = self.split("actions", batch.actions)
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        for index, name in enumerate(self.layout.names):
            share = list(self.actors.values()).count(self.actors[name])
            weights = batch.weights[:, index]
            with torch.no_grad():
                actors = self.target_actors if config.target_actor else self.actors
                following = {
                    n: actors[n](after[n]).tanh() * batch.acts_next[:, [i]]
                    for i, n in enumerate(self.layout.names)
                }
                values = [
                    self.q(twin[name], name, after, following) for twin in self.target_critics
                ]
                y = (
                    batch.returns[:, index]
                    + batch.discounts[:, index] * torch.stack(values).min(0).values
                )
            for twin in reversed(self.critics):
                loss = (weights * (self.q(twin[name], name, before, actions) - y) ** 2).mean()
                (loss / share).backward()
                losses[f"critic_loss/{name}"] = loss.item()
        critics = [net for net in self.optimizers if net not in self.actors.values()]
        if config.critic_first:
            self.step(critics, True)
        for index, name in enumerate(self.layout.names):
            share = list(self.actors.values()).count(self.actors[name])
            weights = batch.weights[:, index]
            logits = self.actors[name](before[name])
            joint = dict(actions)
            if config.teammate_actions == "current":
                for i, n in enumerate(self.layout.names):
                    joint[n] = (
                        self.actors[n](before[n]).tanh().detach() * batch.weights[:, [i]].sign()
                    )
            gain = self.q(self.critics[0][name], name, before, joint | {name: logits.tanh()})
            loss = (weights * (config.logit_penalty * (logits**2).mean(1) - gain)).mean()
            (loss / share).backward(inputs=list(self.actors[name].parameters()))
            losses[f"actor_loss/{name}"] = loss.item()

        self.step([] if config.critic_first else critics, True)
        self.step(set(self.actors.values()), config.grad_clip_of == "all")
        for targets, sources in zip(
            [self.target_actors, *self.target_critics], [self.actors, *self.critics], strict=True
        ):
            for target, source in {targets[name]: sources[name] for name in sources}.items():
                for old, new in zip(target.parameters(), source.parameters(), strict=True):
                    old.data = (1 - config.tau) * old.data + config.tau * new.data
        return losses
