"""What a run starts from, its `init`, says about its settings."""

from collections.abc import Mapping
from typing import Any

from maddpg.acting import policy_files
from maddpg.core.errors import MaddpgError
from maddpg.core.files import expanded
from maddpg.core.variables import as_stored


def describe(source: Any) -> dict[str, Any]:
    if (path := expanded(str(source))).is_file():
        raise MaddpgError(
            f"init={source} is a file. Name a script in it as file.py:name, or save a table of "
            "steps as .csv, .tsv or .txt (each may end in .gz), .xlsx or .parquet."
        )
    return policy_files.describe(policy_files.policy_folder(path))


def shapes(policy: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By team, the agent keys that give actors of this policy's shape."""
    found: dict[str, dict[str, Any]] = {}
    for team, members in policy["teams"].items():
        plans = [a["architecture"] for a in policy["actors"] if a["agents"][0] in members]
        for plan in (plan for plan in plans if not plan.random):
            found[team] = {
                "hidden": plan.hidden,
                "activation": plan.activation,
                "actor_norm": plan.norm,
                "encoder": plan.encoder,
                "normalize_observations": plan.normalize,
                "share_parameters": plan.shared,
                "ensemble": plan.ensemble,
                "memory": "gru" if plan.memory else "none",
            } | ({"agent_id": any(plan.identities for plan in plans)} if plan.shared else {})
            found[team] |= {"memory_size": plan.memory} if plan.memory else {}
            if plan.kind == "attention":
                size = plan.options.get("message_size")
                found[team] |= {"communication": plan.kind, "message_size": size}
            if plan.entity_width:
                found[team] |= {"entity_width": plan.entity_width, "nearest": plan.nearest}
    return as_stored(found)


def entities(policy: Mapping[str, Any], env: Mapping[str, Any]) -> Any:
    """The policy's, unless `env` is another task that declares its own."""
    used = any(actor["architecture"].entity_width for actor in policy["actors"])
    if used and (not env.get("entities") or env.get("id") == policy["env"].get("id")):
        return as_stored(policy["env"].get("entities", {}))
    return env.get("entities", {})
