"""What the client adds to a small trial: this process's CPU time, over replays of the demo on the real engine."""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pier_bridge

TRIALS = 100
DEMO = Path(__file__).resolve().parents[2] / "fixtures/demo"


@dataclass
class Exchange:
    repeat: int
    image: str
    package: str

    def model_dump(self, *, mode: str) -> dict[str, Any]:
        coordinate = {"subject_id": "a", "arm_id": "b", "worker_repeat": self.repeat, "realization_ref": self.package}
        digests = {"image_digest": self.image, "configuration_ref": self.package, "package_digest": self.package}
        binding = {"runtime_version": "0.3.1", **digests}
        return {"coordinate": coordinate, "binding": binding, "trial_name": f"a-b-w{self.repeat}"}


def main() -> None:
    request, result = (
        json.loads((DEMO / f"{name}.jsonl").read_bytes().splitlines()[0]) for name in ("requests", "recording")
    )
    image = pier_bridge.identity()["bridge_image_digest"]
    with tempfile.NamedTemporaryFile("w") as recording:
        recording.writelines(json.dumps(result | {"cell_id": f"a:b:w{n}"}) + "\n" for n in range(TRIALS))
        recording.flush()
        with pier_bridge.AssayClient(
            agent={"kind": "completion"},
            route=request["model_route"],
            limits=request["limits"],
            outcome=lambda wire: wire["kind"],
            options=["--replay", recording.name],
        ) as client:
            cpu, wall = time.process_time(), time.perf_counter()
            for repeat in range(TRIALS):
                exchange = Exchange(repeat, image, request["package_digest"])
                handle = client.create(exchange=exchange, package=request["package"])
                assert handle.run().outcome == "candidate"
                handle.teardown()
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"per trial: {1000 * cpu / TRIALS:.2f} ms of client CPU in {1000 * wall / TRIALS:.0f} ms")


if __name__ == "__main__":
    main()
