"""Compiled functions give what torch gives, on other numbers than those that were traced."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from maddpg.native.graph import Loop, TorchCall
from maddpg.native.stream import Function, Stream
from maddpg.native.tracing import TraceError


def compiled(function, *examples, state=()):
    own = Function(function, examples, state, {})

    def call(*tensors):
        results = (stream := Stream()).add(own, tensors)
        stream.finish()
        return results

    call.steps = own.program.steps
    return call


def numbers(*shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def with_gradients(cases):
    def function(*tensors):
        results = {}
        for name, case in cases.items():
            leaves = [x.detach().requires_grad_() for x in tensors]
            results[name] = y = case(*leaves)
            if y.requires_grad:
                loss = (y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum()
                gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
                results |= {f"{name} by {n}": x for n, x in enumerate(gradients)}
        return results

    return function


def written(x, y):
    z = x.clone()
    early = z * 2
    z[:, 1] = y[1]
    z[..., torch.tensor([4, 0])] = x[..., :2]
    return early + z.add_(torch.tensor([1.0]).mul_(3)).relu_()


INDEX = torch.tensor([2, 0, 2, 1])
LOWERED = {  # of a (3, 5, 37) and a (5, 37)
    "arithmetic": lambda x, y: torch.addcmul(1 - x, x, y, value=0.5) / (y.square() + 1) - x**3,
    "curves": lambda x, y: x.tanh() * y.sigmoid() + x.exp() + (y.abs() + 1).log().sqrt(),
    "activations": lambda x, y: F.silu(x) + F.softplus(5 * y) + F.leaky_relu(x) + y.relu(),
    "choices": lambda x, y: torch.where((x > 0) & ~(y > 1), x.clamp(-1, 1), x.minimum(y)),
    "blends": lambda x, y: x.lerp(y, 0.05) + x.lerp(y, y.sigmoid()) + x.floor() * y.sign(),
    "whole numbers": lambda x, y: ((9 * x).long() % 4 + 2 >= 4).sum(1) * (y[0] > 0).any(),
    "sums": lambda x, y: x.sum(0) + x.mean((0, 2))[:, None] + x.sum() + y.norm(dim=0),
    "counts": lambda x, y: (x > 0).sum(dtype=torch.float32) + y.mean(dtype=torch.float32),
    "extremes": lambda x, y: x.amax(2) + x.min(2).values + y.argmax(1) + y.amin(),
    "softmax": lambda x, y: x.softmax(1) + (9 * y).log_softmax(1),
    "layer norm": lambda x, y: F.layer_norm(x, (37,), y[0], y[1]) + F.layer_norm(x, (5, 37)),
    "products": lambda x, y: torch.baddbmm(x[..., :5], x, x.mT) + x @ y.T + x @ y[:1].T,
    "joins": lambda x, y: torch.cat([x[0], y], 1) + torch.stack([y, x[2]]).view(5, -1),
    "copies": lambda x, y: y.repeat(2, 1, 3)[:, ::2].diagonal(0, 0, 1),
    "lookups": lambda x, y: x[:, INDEX] + F.embedding(INDEX, y) + x.index_select(1, INDEX),
    "gather": lambda x, y: x.gather(2, x.argmin(2, keepdim=True)) + F.one_hot(y.argmax(1), 37),
    "scatter": lambda x, y: x.scatter_add(2, (x.detach() > 0).long() * 3, x * y),
    "in place": written,
}
LEFT_TO_TORCH = {
    "convolution": lambda x, y: F.conv1d(x.relu(), y[:2, :15].reshape(2, 5, 3)) + 1,
    "sorted": lambda x, y: (x * y).sort(1).values.cumsum(2).double().sin_().float(),
}


@pytest.mark.parametrize("cases", [LOWERED, LEFT_TO_TORCH])
def test_values_and_gradients_are_torchs(cases):
    function, shapes = with_gradients(cases), ((3, 5, 37), (5, 37))
    own, given = compiled(function, *numbers(*shapes, seed=0)), numbers(*shapes, seed=1)
    assert any(isinstance(step, TorchCall) for step in own.steps) == (cases is LEFT_TO_TORCH)
    for _ in range(2):  # a run leaves nothing behind for the next
        assert_close(own(*given), function(*given), atol=1e-4, rtol=1e-4)


def test_curves_are_accurate_everywhere_and_keep_what_is_not_finite():
    sizes = torch.logspace(-30, math.log10(80), 4001)
    x = torch.cat([sizes, -sizes, torch.tensor([0, 1e30, -1e30, math.inf, -math.inf, math.nan])])
    names = "exp", "log", "log1p", "tanh", "atanh", "sigmoid", "relu", "rsqrt", "nan_to_num"
    results = compiled(lambda x: {name: getattr(x, name)() for name in names}, x)(x)
    expected = {name: getattr(x.double(), name)().float() for name in names}
    expected["nan_to_num"] = x.nan_to_num()
    assert_close(results, expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_products_of_any_shape_and_layout(threads):
    rng, shapes = random.Random(0), [(2, 600, 130, 70)]
    shapes += [(rng.randint(1, 3), *rng.choices([2, 5, 16, 33, 64, 150], k=3)) for _ in range(30)]

    def function(*tensors):
        results = {}
        for n, (a, b) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            flipped = [x.view(len(x), x.shape[2], x.shape[1]).mT for x in (a, b)]
            results |= {f"{n}": a @ b, f"{n} flipped": torch.bmm(*flipped)}
        return results

    pairs = [x for s, m, k, n in shapes for x in ((s, m, k), (s, k, n))]
    before, given = torch.get_num_threads(), numbers(*pairs, seed=1)
    torch.set_num_threads(threads)
    try:
        results = compiled(function, *numbers(*pairs, seed=0))(*given)
    finally:
        torch.set_num_threads(before)
    exact = {name: x.float() for name, x in function(*(x.double() for x in given)).items()}
    assert_close(results, exact, atol=1e-4, rtol=1e-5)


def tangle(seed, state, x):
    """Random views, arithmetic and writes, of which some go to the `state`."""
    rng, values = random.Random(seed), [x, *state]

    def view():
        own = rng.choice(values[-4:] + state)
        return rng.choice([
            lambda: own, lambda: own, lambda: own.T, lambda: own[1].expand(6, 6),
            lambda: own.reshape(3, 12).T.reshape(6, 6), lambda: own.diagonal().expand(6, 6).T,
            lambda: own.flatten()[7:13].expand(6, 6), lambda: own.sum(1, True).expand(6, 6) / 6,
        ])()  # fmt: skip

    for _ in range(12):
        new, target = (view() - 0.5 * view()).clone(), rng.choice(values[1:])
        match rng.randrange(6):
            case 0:
                target.copy_(new)
            case 1:
                target.mul_(0.5)
            case 2:
                target[2:4].add_(new[:2])
            case 3:
                target.T.copy_(new)
        values.append(new)
    return rng.choice(values[-3:])


def test_fusion_respects_views_and_the_order_of_writes():
    states = [[numbers((6, 6), (6, 6), seed=n) for n in range(60)] for _ in range(2)]

    def function(each):
        return lambda x: {str(n): tangle(n, own, x).clone() for n, own in enumerate(each)}

    (x,), (other,) = (numbers((6, 6), seed=seed) for seed in (100, 101))
    own = compiled(function(states[0]), x, state=[tensor for s in states[0] for tensor in s])
    function(states[1])(x)  # as the trace has
    assert_close((own(other), states[0]), (function(states[1])(other), states[1]))


def test_a_chain_is_one_loop_that_writes_the_state_in_place():
    mean, x = numbers((100,), (100,), seed=0)

    def function(x):
        mean.copy_(new := mean.lerp((2 * x).tanh().square(), 0.1))
        return {"total": new.sum()}

    steps = compiled(function, x, state=[mean]).steps
    assert [step.combine for step in steps if step.writes[0].numel == 100] == ["", "+"]
    assert all(isinstance(step, Loop) for step in steps)


def test_an_index_out_of_range_is_an_error():
    def function(x):
        return {"counts": torch.zeros(4).scatter_add(0, x.long(), torch.ones(3))}

    own = compiled(function, torch.zeros(3))
    for wrong in (4, math.nan, 1e12):
        with pytest.raises(IndexError):
            own(torch.tensor([3.0, 0, wrong]))
    assert own(torch.tensor([3.0, 0, 0]))["counts"].tolist() == [2, 0, 0, 1]


KEPT = torch.zeros(3)


@pytest.mark.parametrize(
    "case",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x if x[0] > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x * x.equal(-x),
        KEPT.add_,
    ],
)
def test_what_would_be_frozen_is_refused(case):
    with pytest.raises(TraceError):
        compiled(lambda x: {"y": case(x)}, torch.ones(3))
    assert not KEPT.any()


def test_dropout_draws_anew_and_a_failure_in_torch_is_raised():
    own = compiled(lambda x: {"y": F.dropout(x), "z": torch.bernoulli(x / 2)}, x := torch.ones(64))
    assert not own(x)["y"].equal(own(x)["y"])
    with pytest.raises(RuntimeError):
        own(3 * x)
