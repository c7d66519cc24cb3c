"""The real llama-server, with and without the plugin. `make check-llama-cpp` runs this."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from servers import ask, chats, error_of, refusal, running

BUILD = Path(__file__).parents[2] / "build-llama-cpp"
PLUGIN = {"GGML_BACKEND_PATH": str(BUILD / "libggml-flexattn.so"), "FLEXATTN_REPORT": "1"}
COMMAND = BUILD / "bin/llama-server", "-m", BUILD / "model.gguf"


@contextlib.contextmanager
def server(folder, variables, *flags):
    """With the plugin, that must have taken attention."""
    log = folder / "server.log"
    with running([*COMMAND, *flags], variables, log) as post:
        yield post
    said = log.read_text()
    assert ("flexattn: takes" in said) == bool(variables), said
    assert "flexattn: declines" not in said and "set to disabled" not in said, said


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_chats_at_once_in_reused_and_restored_slots(tmp_path, cache):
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
    said = refusal(COMMAND, PLUGIN | {"FLEXATTN_SCORE_MOD": "score + * 2"})
    assert "FLEXATTN_SCORE_MOD" in said and "column 9" in said
