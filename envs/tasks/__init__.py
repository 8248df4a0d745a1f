"""The built-in tasks."""

from typing import Annotated, Any

from pydantic import Strict

from maddpg.core.checks import check


def check_option(name: str, value: Any, kind: Any) -> None:
    check(Annotated[kind, Strict()], value, f"The option {name}")  # type: ignore[arg-type]
