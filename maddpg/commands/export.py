"""Write each actor of a policy as an ONNX file, from raw observations to the environment's actions.

Every file is checked against Policy.act with onnxruntime. No environment is built.

Examples
  maddpg export run=runs/my-run out=onnx
  maddpg export run=runs/my-run/policies/last out=onnx

Keys
  run=      a run folder, a policy folder, or pretrained/tennis
  out=DIR   the folder for AGENT.onnx and manifest.json, which lists their inputs and outputs
  sample=   true exports stochastic actors, and false greedy ones. Unset: as saved
  agent.actor_network=   the module of your own that a policy was trained with
"""

from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.export.config import ExportConfig

    config = settings(ExportConfig, arguments)

    from maddpg.export.write import export

    export(config)
