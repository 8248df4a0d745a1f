"""One agent's actor as an ONNX model, built from its tensors.

It restates `ObservationCodec.encode`, `Actor.act` and `ActionCodec.decode` for a batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from maddpg.core.errors import require
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.observations import ImageFormat, Leaf
from maddpg.core.spaces.tree import Path, assemble, leaves
from maddpg.networks.actor import OBSERVATION_CLIP, Actor
from maddpg.networks.head import FORBIDDEN

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that old runtimes load it
NORM_EPSILON = 1e-5
MASK, MEMBER = "action_mask", "member"


class Port(NamedTuple):
    """An input or an output. `path` leads to its leaf of the observation or the action."""

    name: str
    dtype: str
    shape: list[int | str]
    path: Path | None = None
    optional: bool = False


class Graph:
    """Collects nodes. A value is known by its name; an array among the operands is a constant."""

    def __init__(self) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._onnx = require("onnx", "export")
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def input(self, root: str, path: Path | None, space: Any, default: Any = None) -> str:
        port = self._port(root, path, space)._replace(optional=default is not None)
        self.inputs.append(port)
        if port.optional:  # in ONNX, a constant with an input's name is that input's default
            self._constant(default, port.name)
        return port.name

    def output(self, root: str, path: Path, space: Any, value: str) -> None:
        port = self._port(root, path, space)
        self.outputs.append(port)
        value = self.cast(self.reshape(value, space.shape), space.dtype)
        self._nodes.append(self._onnx.helper.make_node("Identity", [value], [port.name]))

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in operands]
        result = f"{kind}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(kind, names, [result], **attributes))
        return result

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=self._type(dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """`shape` leaves out the batch."""
        return self.op("Reshape", x, np.array([0, *shape], np.int64))

    def columns(self, x: str, index: Any) -> str:
        return self.op("Gather", x, np.array(index, np.int64), axis=1)

    def serialise(self) -> bytes:
        helper = self._onnx.helper
        inputs, outputs = (
            [helper.make_tensor_value_info(p.name, self._type(p.dtype), p.shape) for p in ports]
            for ports in (self.inputs, self.outputs)
        )
        model = helper.make_model(
            helper.make_graph(self._nodes, "actor", inputs, outputs, self._constants),
            producer_name="maddpg",
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
        )
        return model.SerializeToString()

    def _port(self, root: str, path: Path | None, space: Any) -> Port:
        name = ".".join(map(str, (root, *(path or ()))))
        while any(port.name == name for port in self.inputs + self.outputs):  # keys with dots
            name += "_"
        return Port(name, str(space.dtype), ["batch", *map(int, space.shape)], path)

    def _constant(self, value: Any, name: str | None = None) -> str:
        name = name or f"constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def _type(self, dtype: Any) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def build_graph(actor: Actor) -> Graph:
    """`actor` plays for one agent, so each of its sets of weights is a member of the ensemble."""
    graph, (agent,) = Graph(), actor.agents
    given = [
        (leaf, graph.input("observation", leaf.path, leaf.space))
        for leaf in agent.observation.leaves
    ]
    features = [_features(graph, x, leaf.space) for leaf, x in given if not leaf.image]
    images = [_image(graph, x, leaf.space, leaf.image) for leaf, x in given if leaf.image]
    logits, *others = (_network(graph, actor, k, features, images) for k in range(actor.sets))
    if others:
        ticket = graph.input(MEMBER, None, spaces.Discrete(actor.sets))
        member = graph.reshape(graph.op("Mod", ticket, np.int64(actor.sets)), [1])
        for number, other in enumerate(others, 1):
            logits = graph.op("Where", graph.op("Equal", member, np.int64(number)), other, logits)
    if not agent.action.continuous.all():
        logits = graph.op("Where", _allowed(graph, agent, given), logits, np.float32(FORBIDDEN))
    for (path, space), (_, span) in zip(
        leaves(agent.action.space, ""), agent.action.leaves, strict=True
    ):
        graph.output("action", path, space, _action(graph, agent, logits, space, span))
    return graph


def _features(graph: Graph, x: str, space: Any) -> str:
    x = graph.reshape(x, [int(np.prod(space.shape))])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # one-hot
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
        options = [start + k for start, n in zip(starts, counts, strict=True) for k in range(n)]
        repeated = graph.columns(graph.cast(x, np.int64), np.repeat(range(len(counts)), counts))
        x = graph.op("Equal", repeated, np.array(options, np.int64))
    return graph.cast(x, np.float32)


def _image(graph: Graph, x: str, space: Any, image: ImageFormat) -> str:
    """(batch, channels, height, width) in [0, 1], by way of the 256 levels that training saw."""
    if space.dtype != np.uint8 or image.scale != 1:
        real = np.result_type(space.dtype, np.float32).type
        x = graph.op("Round", graph.op("Mul", graph.cast(x, real), real(image.scale)))
        x = graph.op("Clip", x, real(0), real(255))
    x = graph.op("Mul", graph.cast(x, np.float32), np.float32(1 / 255))
    if image.channels_last:
        return graph.op("Transpose", x, perm=[0, 3, 1, 2])
    return graph.reshape(x, image.shape)


def _network(
    graph: Graph, actor: Actor, member: int, features: Sequence[str], images: Sequence[str]
) -> str:
    own = {name: tensor[member].numpy() for name, tensor in actor.tensors().items()}
    shape, parts = actor.shape, []
    if features:
        x = graph.op("Concat", *features, axis=1)
        if shape.normalize:
            x = graph.op("Mul", graph.op("Sub", x, own["input.mean"]), own["input.scale"])
            x = graph.op("Clip", x, np.float32(-OBSERVATION_CLIP), np.float32(OBSERVATION_CLIP))
        parts.append(x)
    for number, x in enumerate(images):
        for index, (_, _, stride, padding) in enumerate(actor.cnn.layers[number]):
            weight, bias = (own[f"conv.{number}.{index}.{part}"] for part in ("weight", "bias"))
            x = graph.op("Conv", x, weight, bias, strides=[stride] * 2, pads=[padding] * 4)
            x = graph.op("Relu", x)
        parts.append(graph.op("Flatten", x))
    x = graph.op("Gemm", graph.op("Concat", *parts, axis=1), own["0.weight"], own["0.bias"])
    if shape.agent_id:
        x = graph.op("Add", x, own["identity"])
    if shape.norm != "none":
        affine = own["norm.weight"][0], own["norm.bias"][0]
        if shape.norm == "layer":
            x = graph.op("LayerNormalization", x, *affine, epsilon=NORM_EPSILON)
        else:
            moments = own["norm.mean"][0], own["norm.variance"][0]
            x = graph.op("BatchNormalization", x, *affine, *moments, epsilon=NORM_EPSILON)
    for index in range(1, len(shape.hidden) + 1):
        x = graph.op("Gemm", graph.op("Relu", x), own[f"{index}.weight"], own[f"{index}.bias"])
    return x


def _allowed(graph: Graph, agent: Agent, given: Sequence[tuple[Leaf, str]]) -> str:
    """(batch, action width) bool: from the observation's mask, or else from an optional input."""
    codec = agent.action
    masks = [(leaf, x) for leaf, x in given if leaf.path[:1] == (MASK,)]
    parts = [(x, _masked_columns(agent, leaf)) for leaf, x in masks]
    if not parts:
        columns = np.flatnonzero(~codec.continuous)
        space, everything = spaces.MultiBinary(len(columns)), np.ones((1, len(columns)), np.int8)
        parts = [(graph.input(MASK, None, space, everything), columns)]
    entries = [graph.cast(graph.reshape(x, [len(columns)]), bool) for x, columns in parts]
    covered = np.concatenate([columns for _, columns in parts])
    source, free = np.zeros(codec.width, int), np.ones(codec.width, bool)
    source[covered], free[covered] = np.arange(len(covered)), False
    return graph.op("Or", graph.columns(graph.op("Concat", *entries, axis=1), source), free)


def _masked_columns(agent: Agent, part: Leaf) -> np.ndarray:
    """The action columns that one leaf of a mask governs. The codec knows how masks nest."""
    codec = agent.observation
    only_part_forbids = (np.full(leaf.space.shape, leaf is not part) for leaf in codec.leaves)
    allowed = agent.action.mask(assemble(codec.space, only_part_forbids), None)
    assert allowed is not None
    return np.flatnonzero(~allowed)


def _action(graph: Graph, agent: Agent, logits: str, space: Any, span: slice) -> str:
    """(batch, numbers): one leaf of the greedy action, in the environment's units."""
    codec = agent.action
    parts = [
        graph.columns(logits, range(start, stop))
        for _, start, stop in codec.segments
        if span.start <= start < span.stop
    ]
    if isinstance(space, spaces.MultiBinary):
        return graph.op("Greater", parts[0], np.float32(0))
    if not isinstance(space, spaces.Box):
        chosen = graph.op("Concat", *(graph.op("ArgMax", x, axis=1) for x in parts), axis=1)
        return graph.op("Add", chosen, np.ravel(space.start).astype(np.int64))
    x = graph.op("Mul", graph.op("Tanh", parts[0]), codec.scale[span])
    x = graph.op("Add", x, codec.offset[span])
    real = np.result_type(space.dtype, np.float32)
    x = graph.cast(x if space.dtype.kind == "f" else graph.op("Round", x), real)
    low, high = (bound.ravel().astype(real) for bound in (space.low, space.high))
    return graph.op("Min", graph.op("Max", x, low), high)
