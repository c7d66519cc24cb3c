"""ONNX Runtime's three attention operators, each alone in a model, with IO binding."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from problem import (
    DTYPES,
    CannotRunError,
    PagedProblem,
    Problem,
    Setup,
    package_version,
    require_memory,
    rotated,
)
from ragged import named_mods, stacked, to_ragged, token_error
from trial import Reporter, Trial, pin_first_thread

GQA, MHA, STANDARD = "GroupQueryAttention", "MultiHeadAttention", "Attention"
ONNX_TYPES = {torch.float32: 1, torch.int8: 3, torch.int32: 6, torch.float16: 10}


@dataclass
class Node:
    inputs: list[torch.Tensor | None]
    out: torch.Tensor
    attributes: dict[str, Any]
    rotating: list[int]  # Which inputs.
    in_place: list[int] = field(default_factory=list)  # The inputs that are further outputs too.


def version() -> str | None:
    return package_version("onnx") and package_version("onnxruntime")


def setups(problem: Problem | PagedProblem) -> list[Setup]:
    """It has no bf16 kernels and no paged cache on the CPU."""
    if isinstance(problem, PagedProblem):
        return [] if problem.fields["storage"] in DTYPES else [Setup("i8", form=GQA)]
    layouts = problem.head_layouts()
    return [
        Setup("f32", form=GQA),
        Setup("f16", form=GQA),
        Setup("f32", layouts[-1], MHA),
        *(Setup("f32", heads, STANDARD) for heads in layouts if heads != "expanded"),
    ]


def _by_token(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def _group_query(problem: Problem | PagedProblem, setup: Setup) -> Node:
    mods, bias = named_mods(problem), None
    if isinstance(problem, PagedProblem):
        q, k, v = (x.float() for x in stacked(to_ragged(problem, 0)))
    else:
        unnamed_mask = mods.other_mask or mods.documents or mods.tree is not None
        if unnamed_mask or (problem.score and not mods.softcap):
            bias = problem.bias(setup, with_score=not mods.softcap).to(DTYPES[setup.dtype])
            bias = bias.expand(-1, -1, problem.q_len, problem.kv_len).contiguous()
        if setup.dtype != "f32":
            require_memory(4.0 * problem.scores(), "its scores")
        q, k, v = problem.inputs(setup)
    batch, heads, q_len, _ = q.shape
    new = [_by_token(x[:, :, -q_len:]) for x in (k, v)]
    attributes = {
        "num_heads": heads,
        "kv_num_heads": k.shape[1],
        "local_window_size": mods.window or -1,
        "softcap": mods.softcap,
    }
    if not mods.causal:
        attributes["causal"] = 0
    scales: list[torch.Tensor | None] = [None, None]
    if setup.dtype == "i8":
        steps = [x.abs().amax(dim=(0, 2), keepdim=True) / 127 for x in (k, v)]
        k, v = (x.div_(s).round_().to(torch.int8) for x, s in zip((k, v), steps, strict=True))
        scales = [*steps]
        attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}
        attributes["kv_cache_bit_width"] = 8
    total = torch.tensor([k.shape[2]], dtype=torch.int32)
    q = _by_token(q)
    inputs = [q, *new, k, v, (total - 1).repeat(batch), total, None, None, None, bias, None]
    inputs += scales
    if batch > 1 and 1 < q_len < k.shape[2]:  # It takes such a batch only with the lengths.
        inputs += [None, None, torch.full((batch,), q_len, dtype=torch.int32)]
    return Node(inputs, torch.empty_like(q), attributes, rotating=[0, 3, 4], in_place=[3, 4])


def _multi_head(problem: Problem, setup: Setup) -> Node:
    causal = problem.is_causal() and not problem.score
    bias = None
    if problem.mask or problem.score:  # Without them, it tiles the scores.
        require_memory(4.0 * problem.scores(), "its scores")
        bias = None if causal else problem.bias(setup)
    q, k, v = problem.inputs(setup)
    attributes = {"num_heads": q.shape[1], "unidirectional": int(causal)}
    q = _by_token(q)
    return Node([q, k, v, None, None, bias], torch.empty_like(q), attributes, rotating=[0, 1, 2])


def _standard(problem: Problem, setup: Setup) -> Node:
    require_memory(4.0 * problem.scores(), "its scores")
    softcap = problem.softcap()
    causal = problem.is_causal() and (bool(softcap) or not problem.score)
    bias = None
    if (problem.mask or problem.score) and not causal:
        bias = problem.bias(setup, with_score=not softcap)
    q, k, v = problem.inputs(setup)
    attributes = {"is_causal": int(causal), "softcap": softcap}
    return Node([q, k, v, bias], torch.empty_like(q), attributes, rotating=[0, 1, 2])


def _session(operator: str, node: Node, threads: int) -> Any:
    runtime, helper = import_module("onnxruntime"), import_module("onnx.helper")

    def described(name: str, x: torch.Tensor | None) -> Any:
        assert x is not None
        return helper.make_tensor_value_info(name, ONNX_TYPES[x.dtype], list(x.shape))

    names = ["" if x is None else f"in{i}" for i, x in enumerate(node.inputs)]
    while not names[-1]:
        names.pop()
    outputs = {"out": node.out} | {f"out{i}": node.inputs[i] for i in node.in_place}
    domain = "" if operator == STANDARD else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(operator, names, list(outputs), domain=domain, **node.attributes)],
        "attention",
        [described(name, x) for name, x in zip(names, node.inputs, strict=False) if name],
        [described(name, x) for name, x in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    if cpus := pin_first_thread(threads):
        affinities = ";".join(str(cpu + 1) for cpu in cpus)  # It counts them from 1.
        options.add_session_config_entry("session.intra_op_thread_affinities", affinities)
    options.log_severity_level = 4
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _bind(session: Any, node: Node, rotating: list[torch.Tensor]) -> Any:
    def place(x: torch.Tensor) -> tuple[object, ...]:
        return "cpu", 0, ONNX_TYPES[x.dtype], list(x.shape), x.data_ptr()

    binding = session.io_binding()
    binding.bind_output("out", *place(node.out))
    inputs = dict(enumerate(node.inputs)) | dict(zip(node.rotating, rotating, strict=True))
    for i, x in inputs.items():
        if x is not None:
            binding.bind_input(f"in{i}", *place(x))
            if i in node.in_place:
                binding.bind_output(f"out{i}", *place(x))
    return binding


def time_attention(problem: Problem | PagedProblem, trial: Trial, reporter: Reporter) -> None:
    setup = trial.setup
    if setup.form == GQA:
        node = _group_query(problem, setup)
    elif isinstance(problem, Problem):
        node = (_multi_head if setup.form == MHA else _standard)(problem, setup)
    else:
        raise CannotRunError("it has no paged cache")
    session = _session(setup.form, node, trial.threads)
    copies = rotated(
        [x for i in node.rotating if (x := node.inputs[i]) is not None], trial.rotation
    )
    bindings = [_bind(session, node, copy) for copy in copies]

    def error(_: object) -> float:
        if setup.form == GQA:
            return token_error(problem, node.out)
        if setup.form == MHA:
            return problem.error(
                node.out.unflatten(2, (node.attributes["num_heads"], -1)).transpose(1, 2)
            )
        return problem.error(node.out)

    reporter.ready()
    reporter.time_calls(
        trial, lambda run: session.run_with_iobinding(bindings[run % len(bindings)]), error
    )
