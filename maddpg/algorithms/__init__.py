"""The algorithms, each in one file with its settings, its parts and its losses.

Subclass one to change a loss, and pass the class as `agent.algorithm`.
"""

from typing import Any

from maddpg.algorithms.dqn import Dqn
from maddpg.algorithms.harl import Haddpg, Happo, Hasac
from maddpg.algorithms.maddpg import Maddpg
from maddpg.algorithms.mappo import Mappo
from maddpg.algorithms.masac import Masac
from maddpg.algorithms.masvg import Masvg
from maddpg.algorithms.mat import Mat
from maddpg.core.code import is_code
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.user_code import name_of, resolve
from maddpg.learning.algorithm import Algorithm

__all__ = ["Dqn", "Haddpg", "Happo", "Hasac", "Maddpg", "Mappo", "Masac", "Masvg", "Mat"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "maddpg": Maddpg,
    "dqn": Dqn,
    "mappo": Mappo,
    "masac": Masac,
    "masvg": Masvg,
    "happo": Happo,
    "haddpg": Haddpg,
    "hasac": Hasac,
    "mat": Mat,
}


def find(algorithm: Any, key: str = "agent.algorithm") -> type[Algorithm]:
    """The class for a built-in name, a user's class, or the name of a user's class."""
    if not callable(algorithm) and not is_code(str(algorithm)):
        if str(algorithm) not in ALGORITHMS:
            hint = suggest(str(algorithm), ALGORITHMS)
            raise MaddpgError(f"{key}={algorithm} is neither built in nor file.py:Class. {hint}")
        return ALGORITHMS[algorithm]
    found = resolve(algorithm, key)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise MaddpgError(
            f"{key}: {name_of(algorithm)} must be a subclass of maddpg.algorithms.Maddpg, Dqn, "
            "Mappo or Masac, or of maddpg.learning.off_policy.OffPolicy."
        )
    return found
