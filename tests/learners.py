"""Ways into a built algorithm, for tests of its maths."""

from maddpg.learning.step import Plan
from maddpg.networks.network import networks_in
from maddpg.networks.random_generator import RandomGenerator

BOTH = (("critic", "actor"),)


def targets_of(learner):
    return dict(zip(networks_in(learner.nets), networks_in(learner.target), strict=True))


def first_critic(learner):
    return next(x for name, x in learner.nets.critic.networks.items() if name.startswith("critic/"))


def batch_at(learner, rows, **rule):
    batch = learner.source.batch_at(rows, learner.rule._replace(**rule), learner.context.rng)
    return learner.prepare(batch)


def figures_for(learner, batch):
    """What an update on `batch` would report. Nothing is learned."""
    step, plan = learner.engine.step, Plan(learner.objective, BOTH)
    return step.apply(
        plan, step.state, step.rates, batch, RandomGenerator(learner.context.generator)
    )[1]


def spy_on(monkeypatch, owner, name):
    """A list that gets the arguments of each call."""
    calls, real = [], getattr(owner, name)

    def spy(*arguments):
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(owner, name, spy)
    return calls
