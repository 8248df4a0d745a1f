"""The `export` command's work: an ONNX file for each agent, checked against `Policy.act`."""

import json
import logging
import re
import warnings
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from maddpg.acting.policy import Policy
from maddpg.core.errors import MaddpgError, require
from maddpg.core.files import Output
from maddpg.core.spaces.tree import assemble, pick
from maddpg.core.text import printable
from maddpg.core.user_code import blame
from maddpg.export.config import ExportConfig
from maddpg.export.model import MASK, MEMBER, Deployed
from maddpg.networks.actor import MEMORY, Actor

FORMAT_VERSION = 1
OPSET = 18  # the oldest that torch's exporter writes
SAMPLES = 64
TOLERANCE = 1e-4  # rounding stays far below it, and a wrong graph lands far above
WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)
MANIFEST = "manifest.json"
OUTPUT = Output("export", r"manifest\.json|[\w-]+\.onnx", MANIFEST, mark='"file": "{name}"')


def export(config: ExportConfig) -> dict[str, Any]:
    """Nothing is written unless every model passes its check."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "export")
    policy = Policy.load(config.run, config.agent.actor_network)
    out = Path(config.out).expanduser()
    actors = {name: a for a in policy._actors if not a.architecture.random for name in a.names}
    if not actors:
        raise MaddpgError(f"Every agent of {config.run} plays at random: none has an actor.")
    models, agents, programs = {}, {}, dict[Actor, Any]()
    for name, file in file_names(list(actors)).items():
        actor = actors[name]
        row = actor.names.index(name)
        deployed = Deployed(actor.copy_for([actor.agents[row]], [row]))
        if (
            actor not in programs
        ):  # tracing takes seconds, and a group's agents differ only in weights
            programs[actor] = _trace(deployed)
        models[file] = _serialise(programs[actor], deployed)
        agents[name] = {
            "file": file,
            "inputs": [port.entry() for port in deployed.inputs],
            "outputs": [port.entry() for port in deployed.outputs],
            "members": actor.architecture.ensemble,
            "largest_difference": _check(models[file], deployed, policy),
        }
    skipped = [name for name in policy.agents if name not in actors]
    manifest = {
        "format_version": FORMAT_VERSION,
        "opset": OPSET,
        "agents": agents,
        "random_agents": skipped,
    }
    OUTPUT.write(out, models | {MANIFEST: f"{json.dumps(manifest, indent=2)}\n".encode()})
    for entry in agents.values():
        difference = entry["largest_difference"]
        print(printable(f"Wrote {out / str(entry['file'])}, within {difference:.1e} of Policy.act"))
    print(printable(f"Wrote {out / MANIFEST}"))
    if skipped:
        print(f"These play at random, so they have no file: {', '.join(map(repr, skipped))}")
    return manifest


def _trace(deployed: Deployed) -> Any:
    batch = torch.export.Dim("batch")
    examples = tuple(torch.from_numpy(port.ones(3)) for port in deployed.inputs)
    axes = tuple(
        {0: batch} | ({1: torch.export.Dim.DYNAMIC} if port.grows else {})
        for port in deployed.inputs
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it notes that torchvision is absent
    culprit = f"Exporting the actor of '{deployed.agent.name}'"
    with blame(culprit, MaddpgError), warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            deployed.eval(),
            (examples,),
            input_names=[port.name for port in deployed.inputs],
            output_names=[port.name for port in deployed.outputs],
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # it would fold this agent's weights into constants
            verbose=False,
        )


def _serialise(program: Any, deployed: Deployed) -> bytes:
    onnx, weights = require("onnx", "export"), deployed.state_dict()
    known = program.model.graph.initializers
    program.apply_weights({name: weights[name] for name in weights if name in known})
    model = program.model_proto
    graph = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    graph.ClearField("value_info")
    for port, declared in zip(deployed.inputs, graph.input, strict=True):
        if port.optional:  # in ONNX, a constant with an input's name is that input's default
            graph.initializer.append(onnx.numpy_helper.from_array(port.ones(1), port.name))
            declared.type.tensor_type.shape.dim[0].dim_param = "batch_or_1"
    return model.SerializeToString()


def file_names(agents: Sequence[str]) -> dict[str, str]:
    """Names that are safe on any disk, and distinct on one that ignores case."""
    stems = {}
    for name in agents:
        stem = re.sub(r"^-|[^\w-]", "_", name, flags=re.ASCII)[:100]
        stems[name] = f"_{stem}" if not stem or WINDOWS_DEVICE.fullmatch(stem) else stem
    chosen, taken = {}, set()
    for name in sorted(agents, key=lambda name: stems[name] != name):  # safe names choose first
        options = (stems[name] + (f"-{number}" if number > 1 else "") for number in count(1))
        chosen[name] = next(stem for stem in options if stem.lower() not in taken)
        taken.add(chosen[name].lower())
    return {name: f"{chosen[name]}.onnx" for name in agents}


def _check(model: bytes, deployed: Deployed, policy: Policy) -> float:
    """The largest difference from `policy.act` in a continuous action, on random observations."""
    runtime, rng = require("onnxruntime", "export"), np.random.default_rng(0)
    actor, name = deployed.actor, deployed.agent.name
    options = runtime.SessionOptions()
    options.log_severity_level = 3  # it warns of every optional input
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    observations = _sample_observations(actor, rng)
    feed = {
        port.name: np.array([pick(each, port.path) for each in observations], port.dtype)
        for port in deployed.inputs
        if port.path is not None
    }
    codec = actor.agents[0].action
    masks = rng.integers(2, size=(SAMPLES, (~codec.continuous).sum()), dtype=np.int8)
    plan, actions, members, remembered = actor.architecture, [], [], []
    memories = rng.uniform(-1, 1, (SAMPLES, plan.ensemble * plan.memory)).astype(np.float32)
    for observation, mask, memory in zip(observations, masks, memories, strict=True):
        policy.reset()
        policy._memories[name, 0] = torch.from_numpy(memory).view(plan.ensemble, plan.memory)
        members.append(policy._member_draws[name, 0])
        info = {MASK: mask > 0} if any(port.optional for port in deployed.inputs) else {}
        actions.append(policy.act({name: observation}, {name: info})[name])
        remembered.append(policy._memories[name, 0].flatten())
    extras: dict[str, np.ndarray] = {
        MASK: masks,
        MEMBER: np.array(members, np.int64),
        MEMORY: memories,
    }
    feed |= {port.name: extras[port.name] for port in deployed.inputs if port.path is None}

    largest = 0.0
    kinds = [*(space for space, _ in codec.leaves), spaces.Box(-1, 1)]  # and perhaps the memory
    for port, got, space in zip(deployed.outputs, session.run(None, feed), kinds, strict=False):
        each = remembered if port.path is None else [pick(a, port.path) for a in actions]
        expected = np.array([np.asarray(value) for value in each], float)
        difference = np.abs(got - expected).reshape(SAMPLES, -1)
        if got.dtype.kind == "f":
            reach = max(1.0, *(float(np.abs(bound).max()) for bound in (space.low, space.high)))
            agrees = difference.max() <= max(TOLERANCE, np.finfo(got.dtype).eps) * reach
            largest = max(largest, float(difference.max()))
        else:
            agrees = difference.any(1).sum() <= 1  # rounding may settle a near tie either way
        if not agrees:
            raise MaddpgError(
                f"The ONNX model of '{name}' differs from Policy.act by {difference.max():.3g} "
                f"in {port.name}, so nothing was written."
            )
    return largest


def _sample_observations(actor: Actor, rng: np.random.Generator) -> list[Any]:
    """Boxes are drawn near what training saw: far outside it, saturation would hide an error."""
    codec, columns = actor.agents[0].observation, []
    features = rng.standard_normal((SAMPLES, codec.features))
    if actor.architecture.normalize:
        mean, scale = (x.numpy() for x in actor.statistics())
        features = mean + features / np.where(scale > 0, scale, 1)
    for leaf in codec.leaves:
        space = leaf.space
        if isinstance(space, spaces.Box) and not leaf.image:
            values = features[:, leaf.columns].reshape(SAMPLES, *space.shape)
            columns.append(list(values.clip(space.low, space.high).astype(space.dtype)))
        else:
            space.seed(int(rng.integers(2**31)))
            columns.append([space.sample() for _ in range(SAMPLES)])
    return [assemble(codec.space, iter(values)) for values in zip(*columns, strict=True)]
