"""The `export` command's work: ONNX files for each agent, or one for each team policy."""

import json
import logging
import re
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from maddpg.acting.policy import Policy, sampling_agents
from maddpg.core.errors import MaddpgError, require
from maddpg.core.files import Output, expanded
from maddpg.core.text import printable
from maddpg.core.user_code import blame
from maddpg.export.check import check_model, runner
from maddpg.export.config import ExportConfig
from maddpg.export.messages import Act, Send, exchange
from maddpg.export.model import Deployed
from maddpg.networks.actor import Actor
from maddpg.networks.attention import Attention

FORMAT_VERSION = 1
OPSET = 18  # the oldest that torch's exporter writes
WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)
MANIFEST = "manifest.json"
OUTPUT = Output(
    "export", r"manifest\.json|[\w-]+(\.send|\.act)?\.onnx", MANIFEST, mark='"file": "{name}"'
)
Ways = tuple[bool, bool, bool]  # of an agent: the last arguments of `Deployed`


def export(config: ExportConfig) -> dict[str, Any]:
    """Nothing is written unless every model passes its check."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "export")
    policy = Policy.load(config.run, config.agent.actor_network)
    out, sampling = expanded(config.out), sampling_agents(policy, config.sample, "sample=true")
    actors = [actor for actor in policy._actors if not actor.architecture.random]
    if not actors:
        raise MaddpgError(f"Every agent of {config.run} plays at random: none has an actor.")
    files = file_names([_label(actor, name) for actor in actors for name in actor.names])
    models, agents = dict[str, bytes](), dict[str, Any]()
    for actor in actors:
        masks = policy.masked | policy._ever_masked
        ways = [(name in sampling, name in masks, policy._two_masks) for name in actor.names]
        write = _talkers if isinstance(actor, Attention) else _actor
        agents |= write(actor, ways, policy, files, models)
    skipped = [name for name in policy.agents if name not in agents]
    manifest = {
        "format_version": FORMAT_VERSION,
        "opset": OPSET,
        "agents": agents,
        "random_agents": skipped,
    }
    OUTPUT.write(out, models | {MANIFEST: f"{json.dumps(manifest, indent=2)}\n".encode()})
    for file, entry in {entry["file"]: entry for entry in agents.values()}.items():
        print(printable(f"Wrote {out / file}, {_describe(entry)}"))
    print(printable(f"Wrote {out / MANIFEST}"))
    if skipped:
        print(f"These play at random, so they have no file: {', '.join(map(repr, skipped))}")
    return manifest


def _actor(
    actor: Actor, ways: list[Ways], policy: Policy, files: dict[str, str], models: dict[str, bytes]
) -> dict[str, Any]:
    """Adds its files to `models`, and gives its agents' entries in the manifest."""
    program, rows, entries = None, range(len(actor.names)), dict[str, Any]()
    for together in [[row] for row in rows] if actor.independent else [list(rows)]:
        part = actor.copy_for([actor.agents[row] for row in together], together)
        file = files[_label(part, part.names[0])]
        deployed = Deployed(part, *map(any, zip(*(ways[row] for row in together), strict=True)))
        # Tracing takes seconds, and a group's agents differ only in their weights.
        program = program or _trace(deployed)
        models[file] = _serialise(program, deployed)
        entry = _entry(file, deployed, check_model(runner(models[file]), deployed, policy))
        entries |= dict.fromkeys(
            part.names, entry | {"team": part.names} if deployed.team_axis else entry
        )
    return entries


def _talkers(
    actor: Any, ways: list[Ways], policy: Policy, files: dict[str, str], models: dict[str, bytes]
) -> dict[str, Any]:
    """As `_actor`, with two files for each agent."""
    programs, pairs, entries = dict[type, Any](), [], {}
    for row, agent in enumerate(actor.agents):
        part, stem = actor.alone(agent, row), files[agent.name].removesuffix(".onnx")
        send, act = Send(part), Act(part, *ways[0])
        both = {f"{stem}.send.onnx": send, f"{stem}.act.onnx": act}
        for file, deployed in both.items():
            programs[type(deployed)] = programs.get(type(deployed)) or _trace(deployed)
            models[file] = _serialise(programs[type(deployed)], deployed)
        pairs.append([runner(models[file]) for file in both])
        sending, acting = (_entry(file, deployed, 0) for file, deployed in both.items())
        entries[agent.name] = acting | {
            "send": {k: sending[k] for k in ("file", "inputs", "outputs")}
        }
    difference = check_model(partial(exchange, pairs, send), act, policy, actor.names)
    return {name: entry | {"largest_difference": difference} for name, entry in entries.items()}


def _entry(file: str, deployed: Deployed, difference: float) -> dict[str, Any]:
    return {
        "file": file,
        "inputs": [port.entry() for port in deployed.inputs],
        "outputs": [port.entry() for port in deployed.outputs],
        "members": deployed.actor.architecture.ensemble,
        "draws": deployed.noise is not None,
        "largest_difference": difference,
    }


def _label(actor: Actor, name: str) -> str:
    return name if actor.decentralised else f"team {name}"


def _describe(entry: dict[str, Any]) -> str:
    text = f"within {entry['largest_difference']:.1e} of Policy.act"
    if entry["draws"]:
        text = "which samples as Policy.act does"
    if "send" in entry:
        text += f". Each agent's message comes from its own file, here {entry['send']['file']}"
    if "team" in entry:
        text += f". It is not decentralised: it acts for {', '.join(entry['team'])} at once"
    return text


def _trace(deployed: Deployed) -> Any:
    batch = torch.export.Dim("batch")
    examples = tuple(torch.from_numpy(port.ones(3)) for port in deployed.inputs)
    axes = tuple(
        {0: batch} | ({port.grows: torch.export.Dim.DYNAMIC} if port.grows else {})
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
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input)}
    for node in graph.node:  # onnxruntime warns of each CastLike that it cannot fold
        if node.op_type == "CastLike" and (kind := types.get(node.input[1])):
            node.op_type = "Cast"
            node.attribute.append(onnx.helper.make_attribute("to", kind))
            del node.input[1]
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
