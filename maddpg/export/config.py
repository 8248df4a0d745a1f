"""The settings of `export`."""

from dataclasses import field

from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED
from maddpg.evaluation.config import OwnNetworks


@dataclass(config=CHECKED)
class ExportConfig:
    run: str
    out: str = "export"
    sample: bool | None = None  # null: as the policy was saved
    agent: OwnNetworks = field(default_factory=OwnNetworks)
