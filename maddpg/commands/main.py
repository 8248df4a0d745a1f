"""The entry point of `maddpg NAME`, `python -m maddpg NAME` and `python scripts/NAME.py`."""

import io
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

from maddpg.core.errors import MaddpgError, hide, suggest, within_memory
from maddpg.core.text import printable, quoted

# Each is a module here, with its help as the docstring and a `main(arguments)`.
COMMANDS = {
    "train": "train a team, or resume a run",
    "evaluate": "score a saved policy, and record or watch it",
    "check_env": "describe an environment and test its contract",
    "crossplay": "play saved teams against, or beside, each other",
    "best_response": "measure how exploitable a saved team is",
    "report": "compare runs in an HTML page",
    "export": "write a policy's actors as ONNX",
    "benchmark": "measure speed, memory and learning",
}
USAGE = "Usage: maddpg COMMAND [KEY=VALUE ...], or maddpg COMMAND --help\n\n" + "\n".join(
    f"  {name:<15}{purpose}" for name, purpose in COMMANDS.items()
)


def main(command: str | None = None) -> None:
    arguments = sys.argv[1:]
    if command is None and arguments[:1] in ([], ["-h"], ["--help"]):
        print(USAGE)
        return
    command = command or arguments.pop(0)
    try:
        if command not in COMMANDS:
            raise MaddpgError(f"Unknown command '{command}'. {suggest(command, COMMANDS)}")
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show
            sys.stdout.reconfigure(errors="backslashreplace")
        module = import_module(f"maddpg.commands.{command}")
        if "-h" in arguments or "--help" in arguments:
            print(module.__doc__)
        else:
            with within_memory():
                module.main(arguments)
    except (MaddpgError, OSError, UnicodeEncodeError) as error:
        if os.environ.get("HYDRA_FULL_ERROR"):
            raise
        if isinstance(error, UnicodeEncodeError):
            sys.exit(f"Error: {error.object[:200]!a} is not {error.encoding}. Set PYTHONUTF8=1.")
        sys.exit("\n".join(map(printable, f"Error: {hide(str(error))}".split("\n"))))
    except KeyboardInterrupt as interrupt:
        sys.exit(getattr(interrupt, "exit_code", 130))


def command_line(command: str, *arguments: str) -> str:
    """`command` as the user would type it, in the way that this one was started."""
    started = Path(sys.argv[0])
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.relpath(python)
    if started.stem in COMMANDS and started.with_name(f"{command}.py").is_file():
        program = [python, str(started.with_name(f"{command}.py"))]
    elif started.name == "maddpg" and shutil.which("maddpg") == str(started):
        program = ["maddpg", command]
    elif started.name == "maddpg" and started.is_file():  # safer than -m in a stranger's folder
        program = [str(started), command]
    else:
        program = [python, "-m", "maddpg", command]
    return " ".join(map(quoted, [*program, *arguments]))
