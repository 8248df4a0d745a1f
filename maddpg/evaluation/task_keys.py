"""Which `env.*` keys make a task. A new one does, unless it is listed here."""

OF_TRAINING = (
    "name",
    "entities",
    "num_envs",
    "workers",
    "workers_on",
    "isolated",
    "vectorized",
    "solved_score",
    "limits",
)


def changes_task(key: str) -> bool:
    """`key` is dotted, and comes without `env.`."""
    return key.partition(".")[0] not in OF_TRAINING
