"""A script that keeps a Ray of so many CPUs on this machine, and writes its address to ~/address.

Unlike `ray start`, it takes no fixed port, so several can run side by side.
"""

import signal
import sys
from pathlib import Path
from typing import Any

import ray


def main() -> None:
    head: Any = ray.init(
        "local",
        num_cpus=int(sys.argv[1]),
        resources={"TPU": 0},  # or Ray asks a cloud metadata address about any /dev/vfio/N
        include_dashboard=False,
        log_to_driver=False,
    )
    draft = Path.home() / "address.part"
    draft.write_text(head.address_info["gcs_address"])
    draft.replace(draft.with_suffix(""))
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
