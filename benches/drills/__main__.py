"""Drills for a production server, on loopback. Each prints its figures, and exits 1 if a promise is broken.

overload needs prometheus and promtool on PATH, rollout needs nginx, limits needs prlimit, and schema needs schemathesis.
"""

import argparse
import subprocess
import tempfile

from benches.drills import limits, overload, rollout
from benches.harness import edic, require


def schema(program: str) -> None:
    """A request that fits the schema can still be refused, as `unsupported` or for a limit, so that check is off."""
    with edic([program], "--max-tokens=2") as server, tempfile.TemporaryDirectory() as folder:
        command = ["schemathesis", "run", f"http://127.0.0.1:{server.port}/openapi.json", "--max-examples=60"]
        result = subprocess.run([*command, "--exclude-checks=positive_data_acceptance"], cwd=folder, check=False)
    require(result.returncode == 0, "schemathesis found a fault")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("drill", choices=["overload", "rollout", "limits", "schema"])
parser.add_argument("--program", default="target/release/edic")
parser.add_argument("--seconds", type=float, default=600, help="how long the overload lasts")
arguments = parser.parse_args()
if arguments.drill == "overload":
    overload.run(arguments.program, arguments.seconds)
else:
    {"rollout": rollout.run, "limits": limits.run, "schema": schema}[arguments.drill](arguments.program)
