"""10,000 nodes on a Ray cluster of one machine, and of two. Each machine is a network namespace.

Needs Linux, root, iproute2 and two cores. The namespaces have no route out, and are removed
afterwards. Usage: cluster_trial.py MNIST_FOLDER [RATE], where a rate such as 1gbit shapes the link.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bridge_flower.lab.bench.runs import MANY, timed_run

RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.78.0.1:6379"


def shell(line):
    subprocess.run(line.split(), check=True)


def linked_namespaces(stack, rate):
    spaces = [f"bf{os.getpid()}c{machine}" for machine in range(2)]
    for space in spaces:
        shell(f"ip netns add {space}")
        stack.callback(shell, f"ip netns delete {space}")
    shell(f"ip -n {spaces[0]} link add wire type veth peer name wire netns {spaces[1]}")
    for machine, space in enumerate(spaces):
        shell(f"ip -n {space} address add 10.78.0.{machine + 1}/24 dev wire")
        shell(f"ip -n {space} link set lo up")
        shell(f"ip -n {space} link set wire up")
        # Ray finds a machine's own address from its default route.
        shell(f"ip -n {space} route add default dev wire")
        if rate:
            shell(f"tc -n {space} qdisc add dev wire root tbf rate {rate} burst 4m latency 50ms")
    return spaces


def start_ray(stack, space, machine):
    """Start one machine's Ray, on a core of its own, and wait until it has joined."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
    private = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
    head = f"--head --port 6379 --include-dashboard false --temp-dir {home}"
    role = f"--address {HEAD}" if machine else head
    core = sorted(os.sched_getaffinity(0))[machine]
    command = f"ip netns exec {space} taskset -c {core} {RAY} start --block --num-cpus 1 {role}"
    log = stack.enter_context((home / "log").open("w"))
    ray = subprocess.Popen(command.split(), env=os.environ | private, stdout=log, stderr=log)
    stack.callback(ray.wait)
    stack.callback(ray.terminate)
    while "Ray runtime started" not in (text := (home / "log").read_text()):
        if ray.poll() is not None:
            sys.exit(f"Ray did not start:\n{text}")
        time.sleep(0.5)


def main(data_dir, rate=""):
    keys = MANY | {"dataset": "mnist", "data-dir": str(Path(data_dir).absolute())}
    os.environ |= {"OMP_NUM_THREADS": "1", "no_grpc_proxy": "10.78.0.1,10.78.0.2"}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # or Ray listens on loopback only
    for machines in (1, 2):
        with ExitStack() as stack:
            spaces = linked_namespaces(stack, rate)
            for machine in range(machines):
                start_ray(stack, spaces[machine], machine)
            inside = ["ip", "netns", "exec", spaces[0]]
            cost = timed_run(
                keys | {"hosts": machines}, "--address", HEAD, weigh=True, through=inside
            )
        print(f"{machines} of 2 machines: {cost.seconds:.1f} s, {cost.total_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
