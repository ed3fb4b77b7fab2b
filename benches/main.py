"""Runs the benchmark's sections against one scripted provider."""

import subprocess
import sys
import tempfile
from pathlib import Path

import crowd
import graded
import peers
import scale
import targets
import tasks
from harness import Bench

SECTIONS = {
    "peers": peers.rows,
    "graded": graded.rows,
    "crowd": crowd.rows,
    "targets": targets.rows,
    "tasks": tasks.rows,
    "scale": scale.rows,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    engine = "Docker {{.ServerVersion}}, {{.Driver}}, cgroup v{{.CgroupVersion}}, {{.NCPU}} cores"
    subprocess.run(["docker", "info", "--format", engine], check=True)
    with tempfile.TemporaryDirectory() as directory, Bench(Path(directory)) as bench:
        for name in names or SECTIONS:
            print(f"\n## {name}\n")
            for number, row in enumerate(SECTIONS[name](bench)):
                print(f"| {' | '.join(row)} |", flush=True)
                if number == 0:
                    print("|---" * len(row) + "|")


if __name__ == "__main__":
    main(sys.argv[1:])
