import sys
from pathlib import Path

# `python -m` puts the working folder first on the path, and it may hold a stranger's files.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parent.parent:
    del sys.path[0]

from maddpg.commands.main import main

main()
