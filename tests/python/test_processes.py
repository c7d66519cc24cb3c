"""Forked children, and processes that are short of room. Each script has a process of its own."""

import os
import subprocess
import sys

import needs
import pytest

import flexattn as fa

PRELUDE = """
import multiprocessing, os, resource, signal, threading
import numpy as np
x = np.random.default_rng(0).standard_normal((1, 4, 128, 32), np.float32)
def in_child(function):
    def checked():
        signal.alarm(60)
        function()
    child = multiprocessing.get_context("fork").Process(target=checked)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode
def leave_megabytes(count):
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + int(count * 2**20), resource.RLIM_INFINITY))
def threads():
    return len(os.listdir("/proc/self/task"))
"""


def run(script, **variables):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"} | variables
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_a_child_repeats_every_kind_of_call_on_several_threads():
    run("""
import flexattn as fa
def results():
    mask = fa.BlockMask.create("(q * kv) % 7 < 3", 128, 128, block_size=16)
    found = [fa.attention(x, x, x, block_mask=mask), fa.attention(x, x, x, backend="reference")]
    for gemm in fa.system_info()["gemm_providers"]:
        found.append(fa.attention(x, x, x, gemm=gemm))
        found.append(fa.linear(x[0, 0], fa.FrozenWeight.freeze(x.reshape(-1, 32), gemm=gemm)))
    return found
wanted = results()
def check():
    assert all(map(np.array_equal, results(), wanted)) and threads() > 1
in_child(check)
check()
""")


@pytest.mark.parametrize("variables", [{}, {"OMP_PROC_BIND": "true"}], ids=["own", "OpenMP's"])
def test_a_child_may_be_the_first_to_import_it(variables):
    script = """
import ctypes
openmp = ctypes.CDLL("libgomp.so.1")
openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)  # The host's own region.
def check():
    import flexattn as fa
    assert np.array_equal(fa.attention(x, x, x), fa.attention(x, x, x, threads=1))
    assert threads() > 1
in_child(lambda: (check(), in_child(check), check()))
"""
    run(script, **variables)


def test_a_new_thread_follows_pytorchs_count():
    needs.find("torch")
    run("""
import flexattn as fa
import torch
torch.set_num_threads(1)
def call():
    before = threads()
    fa.attention(x, x, x)
    fa.linear(x[0, 0], fa.FrozenWeight.freeze(np.ones((2048, 32), np.float32)))
    found.extend([threads() - before, fa.system_info()["threads"]])
found = []
thread = threading.Thread(target=call)
thread.start()
thread.join()
assert found == [0, 1], found
""")


def test_a_child_shares_pytorchs_threads():
    needs.find("torch")
    run("""
import torch
from flexattn.torch import flex_attention
q = torch.randn(1, 4, 256, 64).exp()
wanted = flex_attention(q, q, q)
def check():
    assert torch.equal(flex_attention(q + 0, q, q), wanted) and threads() > 1
in_child(check)
""")


def test_a_child_can_use_what_other_threads_were_using():
    run("""
import flexattn as fa
cache = fa.KvCache([fa.LayerGroup([0], pages=64)], kv_heads=4, qk_dim=32, dtype="f32")
tokens, plan, workspace = x[0].swapaxes(0, 1), fa.Plan(x, x, x), np.empty(2**22, "u1")
def serve():
    sequence = cache.add()
    cache.reserve({sequence: 128})
    cache.write(0, tokens, tokens)
    out = fa.ragged_attention(tokens, cache.layer(0), cache.batch())
    cache.release(sequence)
    return out
def replan():
    plan.replan(x, x, x)
    return plan.run(x, x, x)
calls = serve, replan, lambda: plan.run(x, x, x, workspace=workspace)
wanted = [call() for call in calls]
def spin(call):
    while True:
        call()
for call in calls:
    threading.Thread(target=spin, args=(call,), daemon=True).start()
def check():
    assert all(np.array_equal(call(), value) for call, value in zip(calls, wanted))
for _ in range(15):
    in_child(check)
""")


def test_too_little_room_for_threads_gives_fewer():
    run("""
import flexattn as fa
wanted = fa.attention(x, x, x, threads=1)
def check(limit, count):
    limit()
    assert np.array_equal(fa.attention(x, x, x, threads=count), wanted)
def few_processes(count):
    if os.getuid() == 0:
        os.setuid(54321)  # The limit does not bind root.
    resource.setrlimit(resource.RLIMIT_NPROC, (count, count))
for megabytes, count in (4, 2), (9, 2), (40, 16):
    in_child(lambda: check(lambda: leave_megabytes(megabytes), count))
for processes in 1, 2, 3, 6:
    in_child(lambda: check(lambda: few_processes(processes), 8))
""")


@pytest.mark.parametrize("variable", [{"OMP_NUM_THREADS": "5000"}, {"OMP_STACKSIZE": "3 G"}])
def test_openmps_variables_may_ask_for_too_much(variable):
    script = """
import flexattn as fa
leave_megabytes(2000)
assert np.array_equal(fa.attention(x, x, x), fa.attention(x, x, x, threads=1))
"""
    run(script, **variable)


def test_onednn_without_room_for_its_code_is_an_error():
    if "onednn" not in fa.system_info()["gemm_providers"]:
        pytest.skip("needs oneDNN")
    run("""
import flexattn as fa
weight = x.reshape(-1, 32)
def refused(call):
    leave_megabytes(3)
    try:
        call(gemm="onednn", threads=1)
    except MemoryError:
        return
    raise AssertionError
in_child(lambda: refused(lambda **options: fa.attention(x, x, x, **options)))
in_child(lambda: refused(lambda **options: fa.FrozenWeight.freeze(weight, **options)))

# Once a plan has been made, its runs generate no more code.
plan, wanted = fa.Plan(x, x, x, gemm="onednn"), fa.attention(x, x, x, threads=1)
leave_megabytes(3)
assert np.allclose(plan.run(x, x, x), wanted, atol=1e-5)
out = np.empty_like(x)
leave_megabytes(0)
try:
    plan.run(x, x, x, out=out)
except MemoryError:
    os._exit(0)
raise AssertionError
""")
