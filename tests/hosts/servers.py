"""Starts a real server on localhost, and compares its chats with transformers."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request

import numpy as np
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def with_address(command):
    """The command with a free port of localhost, and that port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [*command, "--host", "127.0.0.1", "--port", str(port)], port


def refusal(command, variables):
    """What a server says that must not start."""
    command, _ = with_address(command)
    done = subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 1
    return done.stdout + done.stderr


@contextlib.contextmanager
def running(command, variables, log):
    """Gives a function that posts JSON to it."""
    command, port = with_address(command)

    def post(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with OPENER.open(request, timeout=600) as reply:
            return json.loads(reply.read() or "null")

    with log.open("w") as sink:
        process = subprocess.Popen(
            command, env=os.environ | variables, stdout=sink, stderr=sink, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 900
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                post("/health")
                break
            time.sleep(0.1)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def chats(seed):
    def text(count):
        facts = (f"Town {i} has {(i * 37 + seed) % 90 + 10} farms." for i in range(count))
        return " ".join(facts) + f" Write a story about town {count // 2}."

    return [[{"role": "user", "content": text(count + seed)}] for count in (2, 9, 25, 60)]


def ask(post, messages, **more):
    body = {"max_tokens": 16, "temperature": 0, "logprobs": True, "top_logprobs": 5, **more}
    reply = post("/v1/chat/completions", {"messages": messages, "ignore_eos": True, **body})
    return reply["choices"][0]["logprobs"]["content"]


@functools.cache
def _exact():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(MODEL), model


def _id(token):
    return token["id"] if "id" in token else int(token["token"].removeprefix("token_id:"))


def error_of(answers):
    """The RMS distance of the answers' top log-probabilities from transformers' in f32."""
    tokenizer, model = _exact()
    errors = []
    for messages, tokens in answers:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        ids = prompt["input_ids"] + [_id(token) for token in tokens[:-1]]
        with torch.no_grad():
            logits = model(torch.tensor([ids]), logits_to_keep=len(tokens)).logits[0]
        for exact, token in zip(logits.log_softmax(-1), tokens, strict=True):
            errors += [top["logprob"] - exact[_id(top)].item() for top in token["top_logprobs"]]
    return float(np.sqrt(np.mean(np.square(errors))))
