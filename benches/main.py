"""Runs the benchmark's sections against one scripted provider."""

import sys
import tempfile
from pathlib import Path

import peers
import scale
import targets
from harness import Bench

SECTIONS = {"peers": peers.rows, "targets": targets.rows, "scale": scale.rows}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")
    with tempfile.TemporaryDirectory() as directory, Bench(Path(directory)) as bench:
        for name in names or SECTIONS:
            print(f"\n## {name}\n")
            for number, row in enumerate(SECTIONS[name](bench)):
                print(f"| {' | '.join(row)} |", flush=True)
                if number == 0:
                    print("|---" * len(row) + "|")


if __name__ == "__main__":
    main(sys.argv[1:])
