"""Usage: run.py FOLDER

Runs the MPI programs in FOLDER with Open MPI over TCP, each rank in its own network namespace: the
tests, then ranks that are lost, then the timings. It needs root.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from wires import SUBNET, Network, network

# Stands in for ssh. Open MPI tells its hosts apart by their names.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
name=fa%d-${1##*.}
shift
exec ip netns exec "$name" unshare --uts sh -c "hostname $name; $*"
"""
LINKS = [(0, float("inf")), (1e-3, 1.25e9), (5e-3, 125e6), (5e-3, 12.5e6), (5e-3, 2.5e6)]


def launch(net: Network, *command: str | Path) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        agent = Path(folder, "agent")
        agent.write_text(AGENT % os.getpid())
        agent.chmod(0o700)
        settings = {
            "plm_rsh_agent": str(agent),
            "plm_rsh_no_tree_spawn": "1",
            "pml": "ob1",
            "btl": "tcp,self",
            "btl_tcp_if_include": SUBNET,
            "oob_tcp_if_include": SUBNET,
            "mpi_yield_when_idle": "1",
            "rtc": "^hwloc",
        }
        first = next(iter(net.namespaces.values()))
        mpiexec = ["mpiexec", "--allow-run-as-root", "--bind-to", "none", "-x", "OMP_NUM_THREADS=1"]
        return subprocess.run(
            ["ip", "netns", "exec", first, *mpiexec, "-H", ",".join(net.namespaces), *command],
            env=os.environ | {f"OMPI_MCA_{name}": value for name, value in settings.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
            check=False,
        )


def expect(holds: bool, what: str, result: subprocess.CompletedProcess[str]) -> None:
    if not holds:
        sys.exit(f"{result.stdout}\nnot so: {what}")
    print(what, flush=True)


def check(folder: Path) -> None:
    with network(3) as net:
        net.delay = 200e-6
        result = launch(net, folder / "mpi_test", "--gtest_filter=-Large.*:Errors.AFailedAlloc*")
        expect(result.returncode == 0, "the tests pass on 3 ranks", result)
        for call in ("decode", "prefill"):
            for fate in ("absent", "stalls", "dies"):
                result = launch(net, folder / "lost_rank", call, fate)
                told = ("signal 9" if fate == "dies" else "has waited") in result.stdout
                expect(told and result.returncode != 0, f"{call}, {fate}: the job ends", result)


def measure(folder: Path) -> None:
    print("call              delay, ms  Mbit/s  time, ms  bytes: model  counted  on the wire")
    with network(2) as net:
        for net.delay, net.rate in LINKS:
            result = launch(net, folder / "mpi_network")
            if result.returncode != 0:
                sys.exit(result.stdout)
            for row in [json.loads(line) for line in result.stdout.splitlines() if line[:1] == "{"]:
                print(
                    f"{row['name']:<17} {net.delay * 1e3:9.0f} {net.rate * 8e-6:7.0f} "
                    f"{row['seconds'] * 1e3:9.1f} {row['modelled']:13} {row['counted']:8} "
                    f"{row['wire']:12}",
                    flush=True,
                )


if __name__ == "__main__":
    check(Path(sys.argv[1]).resolve())
    measure(Path(sys.argv[1]).resolve())
