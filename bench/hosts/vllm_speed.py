"""Tokens a second in `vllm serve`, with and without the plugin. Other arguments go to it."""

import contextlib
import functools
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil
from pairs import Figures, Pairs, in_turn, parser_for, report

NEW_TOKENS = 48
# It then contacts nothing, and computes on all cores.
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


class Server:
    def __init__(self, arguments: list[str], switch: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.process = subprocess.Popen(
            [
                f"{sys.prefix}/bin/vllm",
                "serve",
                *arguments,
                "--host=127.0.0.1",
                f"--port={self.port}",
            ],
            env=VARIABLES | dict(os.environ) | {"FLEXATTN_VLLM": switch},
            stdout=sys.stderr,
            start_new_session=True,
        )

    def wait(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                self.ask(64)
                return
            time.sleep(0.5)
        raise SystemExit("a server has stopped")

    def ask(self, length: int) -> Figures:
        """The prompt is random, so that no prefix of it is cached."""
        prompt = [random.randrange(100, 8000) for _ in range(length)]
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            start = time.perf_counter()
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            reply = connection.getresponse()
            if reply.status != 200:
                raise SystemExit(reply.read().decode())
            chunks = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
        first_tokens = len(json.loads(chunks[0][1][5:])["choices"][0]["token_ids"])
        resident = sum(process.memory_info().rss for process in self.processes())
        return {
            f"prefill of {length}": length / (chunks[0][0] - start),
            f"decode after {length}": (NEW_TOKENS - first_tokens) / (chunks[-1][0] - chunks[0][0]),
            f"MiB after {length}": resident / 2**20,
        }

    def processes(self) -> list[psutil.Process]:
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """An idle vLLM spins for a while, which would slow the other."""
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--lengths", default="1,128,512,2048,8128")
    options, arguments = parser.parse_known_args()

    def measure(length: int, with_plugin: bool) -> Figures:
        with servers[not with_plugin].paused():
            return servers[with_plugin].ask(length)

    servers = [Server(arguments, switch) for switch in "01"]
    try:
        for server in servers:
            server.wait()
        pairs: Pairs = {}
        for length in map(int, options.lengths.split(",")):
            pairs |= in_turn(functools.partial(measure, length), options.runs)
        report(pairs, options.json)
    finally:
        for server in servers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
