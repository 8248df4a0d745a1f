"""A Ray cluster of two nodes on this machine, which talks to nothing else."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Even with the dashboard and usage statistics off, Ray's API server asks cloud metadata addresses
# where it is. Jobs do not need that server.
RAY_CLUSTER = """
import os, subprocess, sys
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *arguments, **options: None
cluster = Cluster(enable_token_auth=False)
try:
    for _ in range(2):
        cluster.add_node(
            num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True
        )
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    done = subprocess.run(sys.argv[2:], cwd=sys.argv[1], env=environment, timeout=200)
finally:
    cluster.shutdown()
sys.exit(done.returncode)
"""


def on_local_ray(line):
    """Run a command in this folder, with RAY_ADDRESS set."""
    with tempfile.TemporaryDirectory() as scratch:  # short, since it holds Unix sockets
        local = {
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback only
            "RAY_memory_monitor_refresh_ms": "0",
        }
        line = [sys.executable, "-c", RAY_CLUSTER, Path.cwd(), *line]
        subprocess.run(line, cwd=scratch, env=os.environ | local, check=True, timeout=300)
