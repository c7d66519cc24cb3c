"""Python's threads, its signal stacks, and the interpreter's exit."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import assert_close, attend, normal, qkv

import flexattn as fa


def test_python_runs_during_a_call():
    """This thread sees a half-written output, which it could not if the call held the GIL."""
    q, k, v = qkv(1, 8, 8, 256, 256)
    out = np.empty((1, 8, 256, 8), np.float32)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            out[:] = np.nan
            call = pool.submit(fa.attention, q, k, v, out=out, backend="reference", threads=1)
            while not call.done():
                if out.item(0) == out.item(0) and np.isnan(out.item(-1)):
                    # The first may have been read after the call, but then the last was too.
                    return
            call.result()
    raise AssertionError("no call was ever seen in progress")


def test_python_runs_during_a_backward_call():
    q, k, v = qkv(1, 8, 8, 256, 256)
    out, lse = fa.attention(q, k, v, return_lse=True)
    grad = np.empty_like(q)
    options = {"lse": lse, "wrt": {"q": grad}, "backend": "reference", "threads": 1}
    with ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            grad[:] = np.nan
            call = pool.submit(fa.attention_backward, q, k, v, out, out, **options)
            while not call.done():
                if not np.isnan(grad.item(0)) and np.isnan(grad.item(-1)):
                    return
            call.result()
    raise AssertionError("no call was ever seen in progress")


def in_threads(work, count=4):
    start = threading.Barrier(count)

    def run(index):
        start.wait()
        work(index)

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))


def test_threads_trace_run_and_replan_at_once():
    q, k, v = qkv()
    tables = [normal(53, seed=i) for i in range(4)]
    mods = [lambda s, b, h, q, kv, table=table: s + table[kv] for table in tables]
    results = [attend(q, k, v, mod)[0] for mod in mods]
    plan = fa.Plan(q, k, v, score_mod=mods[0], threads=1)

    def work(index):
        for _ in range(20):
            assert_close(fa.attention(q, k, v, score_mod=mods[index], threads=1), results[index])
            plan.replan(q, k, v, score_mod=mods[index], threads=1)
            out = plan.run(q, k, v)
            assert any(np.allclose(out, result, atol=1e-4) for result in results)

    in_threads(work)


def test_threads_share_a_cache():
    cache = fa.KvCache([fa.LayerGroup([0], 400)], kv_heads=1, qk_dim=8, page_size=2)
    prefix, tokens = cache.add(), normal(5, 1, 8)
    cache.reserve({prefix: 5})
    cache.write(0, tokens, tokens)
    wanted = cache.read(prefix, 0)

    def work(index):
        for _ in range(200):
            sequence = cache.fork(prefix)
            cache.reserve({sequence: 9 + index})
            twin = cache.fork(sequence)
            cache.release(sequence)
            assert cache.length(twin) == 14 + index
            cache.truncate(twin, 5)
            assert np.array_equal(cache.read(twin, 0), wanted)
            cache.release(twin)

    in_threads(work)
    cache.release(prefix)
    assert cache.pages_free() == 400


def test_exit_is_clean_with_live_objects_and_daemon_threads():
    script = """
import sys, threading, time
import flexattn as fa, numpy as np
x = np.ones((1, 2, 64, 16), "f4")
sys.kept = fa.Plan(x, x, x, score_mod=lambda s, b, h, q, kv: s + x[b, h, q, 0])
started = threading.Semaphore(0)
def spin():
    while True:
        sys.kept.replan(x, x, x, sinks=np.ones(2, "f4"), threads=1)
        sys.kept.run(x, x, x)
        started.release()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)  # Lets the threads ask for the GIL during shutdown.
slow = Slow()
for _ in range(3):
    threading.Thread(target=spin, daemon=True).start()
for _ in range(20):
    started.acquire()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_process_that_is_refused_amx_runs_on_vectors():
    """Linux refuses AMX while a thread has a signal stack too small for the tiles."""
    if "amx" not in fa.system_info()["isas"]:
        pytest.skip("needs AMX")
    script = """
import ctypes
room = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(room), 0, len(room))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
import flexattn as fa, numpy as np
x = fa.Tensor(np.ones((1, 1, 70, 32), "f4")).to("bf16")
assert np.allclose(fa.attention(x, x, x, out_dtype="f32").numpy(), 1)
print(fa.system_info()["isas"][0])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "avx512\n"
