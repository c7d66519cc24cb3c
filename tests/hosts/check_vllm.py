"""The real `vllm serve`, with and without the plugin. `make check-vllm` runs this."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from servers import MODEL, ask, chats, error_of, refusal, running

PREFIX = Path(sys.prefix)
PLUGIN = {"FLEXATTN_VLLM": "1"}
COMMAND = PREFIX / "bin/vllm", "serve", MODEL, "--return-tokens-as-token-ids"
FP8 = "--kv-cache-dtype=fp8"
STOCK_FP8_ERROR = 0.213  # Measured with AVX-512, without which stock has no such cache.


@contextlib.contextmanager
def server(folder, variables, *flags):
    log = folder / "server.log"
    with running([*COMMAND, *flags], variables, log) as post:
        yield post
    assert ("Attention runs on flexattn" in log.read_text()) == ("FLEXATTN_VLLM" in variables)


@pytest.mark.parametrize(
    ("flags", "common"),
    [
        pytest.param([], {}, id="compiled"),
        pytest.param(
            ["--enforce-eager", FP8, "--max-num-batched-tokens=256"],
            {"LD_PRELOAD": str(PREFIX / "lib/libiomp5.so")},
            id="eager fp8 chunks on Intel's OpenMP",
        ),
    ],
)
def test_chats_at_once(tmp_path, flags, common):
    def answers(variables, flags):
        with server(tmp_path, variables | common, *flags) as post, ThreadPoolExecutor(4) as pool:
            asked = chats(0) + chats(3) + chats(0)  # The last find their prefixes in the cache.
            return list(zip(asked, pool.map(lambda chat: ask(post, chat), asked), strict=True))

    ours = error_of(answers(PLUGIN, flags))
    if FP8 in flags and torch.backends.cpu.get_cpu_capability() != "AVX512":
        print(f"\n{flags}: stock cannot run, and the plugin is {ours:.4f} from transformers")
        assert ours < 1.25 * STOCK_FP8_ERROR
        return
    stock = error_of(answers({}, flags))
    print(f"\n{flags}: stock is {stock:.4f} from transformers, and the plugin {ours:.4f}")
    assert stock < 0.5
    assert ours < 1.25 * stock


def test_a_bad_mod_stops_the_server():
    said = refusal(COMMAND, PLUGIN | {"FLEXATTN_SCORE_MOD": "score + * 2"})
    assert "FLEXATTN_SCORE_MOD" in said and "column 9" in said
