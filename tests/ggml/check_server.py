"""The real llama-server, with and without the plugin. `make check-llama-cpp` runs this."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

BUILD = Path(__file__).parents[2] / "build-llama-cpp"
PLUGIN = {"GGML_BACKEND_PATH": str(BUILD / "libggml-flexattn.so"), "FLEXATTN_REPORT": "1"}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def command(port, *flags):
    address = ["--host", "127.0.0.1", "--port", str(port)]
    return [BUILD / "bin/llama-server", "-m", BUILD / "model.gguf", *address, *flags]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def server(folder, variables, *flags):
    """Gives a function that posts JSON to it. With the plugin, that must have taken attention."""
    port, log = free_port(), folder / "server.log"

    def post(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with OPENER.open(f"http://127.0.0.1:{port}{path}", data, timeout=300) as reply:
            return json.load(reply)

    with log.open("w") as sink:
        process = subprocess.Popen(
            command(port, *flags), env=os.environ | variables, stdout=sink, stderr=sink
        )
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                post("/health")
                break
            time.sleep(0.1)
        yield post
    finally:
        process.terminate()
        process.wait()
    said = log.read_text()
    assert ("flexattn: takes" in said) == bool(variables), said
    assert "flexattn: declines" not in said and "set to disabled" not in said, said


def chats(seed):
    def text(count):
        facts = (f"Town {i} has {(i * 37 + seed) % 90 + 10} farms." for i in range(count))
        return " ".join(facts) + f" Write a story about town {count // 2}."

    return [[{"role": "user", "content": text(count + seed)}] for count in (2, 9, 25, 60)]


def ask(post, messages, **more):
    body = {"max_tokens": 16, "temperature": 0, "logprobs": True, "top_logprobs": 5, **more}
    reply = post("/v1/chat/completions", {"messages": messages, "ignore_eos": True, **body})
    return reply["choices"][0]["logprobs"]["content"]


@pytest.fixture(scope="module")
def error_of():
    """The RMS distance of the answers' top log-probabilities from transformers' in f32."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def measure(answers):
        errors = []
        for messages, tokens in answers:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            ids = prompt["input_ids"] + [token["id"] for token in tokens[:-1]]
            with torch.no_grad():
                logits = model(torch.tensor([ids]), logits_to_keep=len(tokens)).logits[0]
            for exact, token in zip(logits.log_softmax(-1), tokens, strict=True):
                errors += [
                    top["logprob"] - exact[top["id"]].item() for top in token["top_logprobs"]
                ]
        return float(np.sqrt(np.mean(np.square(errors))))

    return measure


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_chats_at_once_in_reused_and_restored_slots(tmp_path, error_of, cache):
    def answers(variables):
        flags = "-ctk", cache, "-ctv", cache, "--slot-save-path", tmp_path
        with server(tmp_path, variables, *flags) as post, ThreadPoolExecutor(4) as pool:
            asked = chats(0) + chats(3)
            replies = list(pool.map(lambda messages: ask(post, messages), asked))
            ask(post, asked[2], id_slot=0)
            post("/slots/0?action=save", {"filename": "state"})
            ask(post, asked[1], id_slot=0)
            assert post("/slots/1?action=restore", {"filename": "state"})["n_restored"] > 200
            return [*zip(asked, replies, strict=True), (asked[2], ask(post, asked[2], id_slot=1))]

    stock, ours = error_of(answers({})), error_of(answers(PLUGIN))
    print(f"\n{cache}: stock is {stock:.4f} from transformers, and the plugin {ours:.4f}")
    assert stock < 0.2
    assert ours < 1.25 * stock


def test_a_context_shift(tmp_path):
    """transformers has no such shift, so stock is the yardstick here."""

    def counted(variables):
        with server(tmp_path, variables, "-c", "256", "-np", "1", "--context-shift") as post:
            prompt = "red green blue yellow " * 55
            body = {"n_predict": 100, "n_probs": 1, "temperature": 0, "ignore_eos": True}
            reply = post("/completion", {"prompt": prompt, "n_keep": 4, **body})
            assert reply["truncated"]
            return reply["completion_probabilities"]

    for stock, ours in zip(counted({}), counted(PLUGIN), strict=True):
        assert ours["id"] == stock["id"]
        assert ours["logprob"] == pytest.approx(stock["logprob"], abs=0.02)


def test_a_mod_changes_the_answer(tmp_path):
    def first_logprob(mod):
        with server(tmp_path, PLUGIN | {"FLEXATTN_SCORE_MOD": mod}) as post:
            return ask(post, chats(0)[0])[0]["logprob"]

    assert abs(first_logprob("score * 0.5") - first_logprob("score")) > 0.05


def test_a_bad_mod_stops_the_server():
    variables = os.environ | PLUGIN | {"FLEXATTN_SCORE_MOD": "score + * 2"}
    done = subprocess.run(
        command(free_port()), env=variables, capture_output=True, text=True, timeout=60, check=False
    )
    assert done.returncode == 1
    assert "FLEXATTN_SCORE_MOD" in done.stderr and "column 9" in done.stderr
