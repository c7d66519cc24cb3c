"""Network namespaces that reach each other, and nothing else, through a switch that adds delay.

The switch is a thread that passes packets between TUN devices, so it needs no netem in the kernel.
"""

import fcntl
import heapq
import os
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

SUBNET = "10.77.0.0/24"
MTU = 65000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@dataclass
class Network:
    """Its settings may change while it runs."""

    delay: float = 0
    """Seconds, one way."""
    rate: float = float("inf")
    """Bytes a second that each host can send."""
    namespaces: dict[str, str] = field(default_factory=dict)
    """By address."""
    devices: dict[int, int] = field(default_factory=dict)
    """By the address's last number."""
    running: bool = True

    def switch(self) -> None:
        travelling: list[tuple[float, int, bytes]] = []
        sent_until = dict.fromkeys(self.devices.values(), 0.0)
        count = 0
        while self.running:
            wait = max(travelling[0][0] - time.monotonic(), 0) if travelling else 0.05
            for device in select.select(list(sent_until), [], [], wait)[0]:
                packet = os.read(device, MTU)
                start = max(sent_until[device], time.monotonic())
                sent_until[device] = start + len(packet) / self.rate
                count += 1
                heapq.heappush(travelling, (sent_until[device] + self.delay, count, packet))
            while travelling and travelling[0][0] <= time.monotonic():
                packet = heapq.heappop(travelling)[2]
                if packet[0] >> 4 == 4 and packet[19] in self.devices:
                    os.write(self.devices[packet[19]], packet)


@contextmanager
def network(hosts: int) -> Iterator[Network]:
    made = Network()
    with ExitStack() as stack:
        for number in range(1, hosts + 1):
            name, address = f"fa{os.getpid()}-{number}", SUBNET.replace("0/24", str(number))
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            device = os.open("/dev/net/tun", os.O_RDWR)
            stack.callback(os.close, device)
            fcntl.ioctl(
                device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI)
            )
            ip("link", "set", name, "netns", name)
            ip("-n", name, "link", "set", name, "name", "wire", "mtu", str(MTU), "up")
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "lo", "up")
            made.namespaces[address], made.devices[number] = name, device
        thread = threading.Thread(target=made.switch)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, made, "running", False)
        yield made
