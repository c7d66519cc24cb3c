"""OpenVINO's SDPA, its fusion with a stateful cache, its PagedAttention, and its MatMul."""

from importlib import import_module
from typing import Any

import torch
from problem import (
    DTYPES,
    CannotRunError,
    LinearProblem,
    PagedProblem,
    Problem,
    Setup,
    copies_to_rotate,
    package_version,
    require_memory,
    rotated,
)
from ragged import Mods, Ragged, cache_dtypes, named_mods, starts, to_ragged, token_error
from trial import Reporter, Trial

PAGE_SIZE = 32  # The only one that it has on the CPU.
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()} | {
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
}


def version() -> str | None:
    return package_version("openvino")


def setups(problem: Problem | PagedProblem) -> list[Setup]:
    """The dtype is the cache's. It computes in f32, or in bf16 if the CPU has hardware for that."""
    dtypes = cache_dtypes(problem, "u8")
    paged = [Setup(dtype, form="paged") for dtype in dtypes]
    if isinstance(problem, PagedProblem):
        return paged
    plain = [Setup(dtype, problem.head_layouts()[-1], "SDPA") for dtype in problem.dtypes()]
    if problem.q_len == problem.kv_len:  # The stateful form then only writes its cache.
        dtypes = [problem.fields["dtype"]]
    return [*plain, *(Setup(dtype, form="stateful") for dtype in dtypes), *paged]


def linear_setups(problem: LinearProblem) -> list[Setup]:
    """For an 8-bit weight it quantizes x by default, where it has kernels for that."""
    forms = ["x in f32", *(["dynamic quantization"] if problem.storage == "i8" else [])]
    return [Setup("f32", form=forms[0]), *(Setup(problem.storage, form=form) for form in forms)]


class OpenVino:
    """Builds and compiles models, and lends them PyTorch's tensors."""

    def __init__(self, trial: Trial) -> None:
        self.ov: Any = import_module("openvino")
        self.ops: Any = import_module("openvino.opset13")
        self._core = self.ov.Core()
        hardware = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        self.precision = "bf16" if trial.setup.dtype == "bf16" and "BF16" in hardware else "f32"
        self._config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": trial.threads,
            "ENABLE_HYPER_THREADING": True,  # Or it would use fewer threads than it is given.
            "INFERENCE_PRECISION_HINT": self.precision,
        }
        self._threads = trial.threads
        self._lent: list[torch.Tensor] = []
        # The Python class's own method spends tens of microseconds on its arguments.
        self._infer = self.ov._pyopenvino.InferRequest.infer

    def element_type(self, x: torch.Tensor) -> Any:
        return getattr(self.ov.Type, TYPE_NAMES[x.dtype])

    def tensor(self, x: torch.Tensor) -> Any:
        self._lent.append(x := x.contiguous())
        return self.ov.Tensor(x.view(torch.uint8).numpy(), list(x.shape), self.element_type(x))

    def parameter(self, x: torch.Tensor, *dynamic_axes: int) -> Any:
        shape = [-1 if axis in dynamic_axes else n for axis, n in enumerate(x.shape)]
        return self.ops.parameter(shape, self.element_type(x))

    def constant(self, values: object, dtype: torch.dtype = torch.int32) -> Any:
        return self.ops.constant(torch.as_tensor(values, dtype=dtype).numpy())

    def compile(self, model: Any, **config: object) -> Any:
        compiled = self._core.compile_model(model, "CPU", self._config | config)
        if (threads := compiled.get_property("INFERENCE_NUM_THREADS")) != self._threads:
            raise CannotRunError(f"it took {threads} threads")
        return compiled

    def request(self, compiled: Any, inputs: list[torch.Tensor], out: torch.Tensor) -> Any:
        request = compiled.create_infer_request()
        self.set_inputs(request, inputs)
        request.set_output_tensor(0, self.tensor(out))
        return request

    def set_inputs(self, request: Any, inputs: list[torch.Tensor]) -> None:
        for i, x in enumerate(inputs):
            request.set_input_tensor(i, self.tensor(x))

    def infer(self, request: Any) -> None:
        self._infer(request, {}, True, False)


def _kernels(compiled: Any, fused: str = "") -> str:
    """The nodes of the compiled graph, which must include `fused`."""
    nodes = compiled.get_runtime_model().get_ordered_ops()
    names = dict.fromkeys(node.get_rt_info()["layerType"].astype(str) for node in nodes)
    if fused and fused not in names:
        raise CannotRunError(f"its compiled graph has no {fused} node")
    return ", ".join(name for name in names if name not in ("Input", "Output", "Const"))


def _additive_mask(problem: Problem, setup: Setup) -> list[torch.Tensor]:
    if problem.score or (problem.mask and not problem.is_causal()):
        return [problem.bias(setup)]
    return []


def _time_sdpa(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    vino = OpenVino(trial)
    if vino.precision != trial.setup.dtype:
        raise CannotRunError("no kernel for this dtype or pattern on this CPU")
    require_memory(4.0 * problem.scores(), "its scores")
    mask = [x.to(DTYPES[vino.precision]) for x in _additive_mask(problem, trial.setup)]
    copies = rotated(problem.inputs(trial.setup), trial.rotation)
    parameters = [vino.parameter(x) for x in copies[0] + mask]
    causal = problem.is_causal() and not mask
    node = vino.ops.scaled_dot_product_attention(*parameters, causal=causal)
    compiled = vino.compile(vino.ov.Model([node], parameters))
    out = torch.empty_like(copies[0][0])
    requests = [vino.request(compiled, copy + mask, out) for copy in copies]
    reporter.ready(_kernels(compiled))
    reporter.time_calls(
        trial, lambda run: vino.infer(requests[run % len(requests)]), lambda _: problem.error(out)
    )


def _stateful_model(vino: OpenVino, inputs: list[torch.Tensor], *, causal: bool) -> Any:
    """The pattern that it fuses, with the inputs q, new k, new v, beams and perhaps a mask."""
    ops = vino.ops
    q, k, v = (vino.parameter(x, 0, 2) for x in inputs[:3])
    beams, mask = vino.parameter(inputs[3], 0), [vino.parameter(x, 3) for x in inputs[4:]]
    batch, kv_heads, _, dim = inputs[1].shape
    heads = inputs[0].shape[1]
    sinks, whole = [], []
    for name, new in (("k", k), ("v", v)):
        info = vino.ov.op.util.VariableInfo()
        info.variable_id, info.data_type = name, new.get_element_type()
        info.data_shape = new.get_partial_shape()
        variable = vino.ov.op.util.Variable(info)
        empty = ops.broadcast(
            vino.constant(0, torch.float32), vino.constant([batch, kv_heads, 0, dim])
        )
        past = ops.gather(ops.read_value(empty, variable), beams, vino.constant(0))
        keys = ops.concat([past, new], 2)
        sinks.append(ops.assign(keys, variable))
        if heads > kv_heads:
            ones = vino.constant(torch.ones(1, 1, heads // kv_heads, 1, 1), torch.float32)
            keys = ops.multiply(ops.unsqueeze(keys, vino.constant(2)), ones)
            keys = ops.reshape(keys, vino.constant([0, heads, -1, dim]), special_zero=True)
        whole.append(keys)
    node = ops.scaled_dot_product_attention(q, *whole, *mask, causal=causal)
    return vino.ov.Model([ops.result(node)], sinks, [q, k, v, beams, *mask])


def _time_stateful(problem: Problem, trial: Trial, reporter: Reporter) -> None:
    """Each call appends to the state, which is put back whenever it has grown by 1%."""
    vino, wide, step = OpenVino(trial), Setup("f32"), problem.q_len
    mask = _additive_mask(problem, wide)
    require_memory(4.0 * problem.scores() / problem.heads * trial.threads, "its scores")
    q, k, v = problem.inputs(wide)
    beams = torch.arange(problem.batch, dtype=torch.int32)
    inputs = [q, k[:, :, -step:], v[:, :, -step:], beams, *mask]
    model = _stateful_model(vino, inputs, causal=problem.is_causal() and not mask)
    compiled = vino.compile(model, KV_CACHE_PRECISION=trial.setup.dtype)
    kernels = _kernels(compiled, "ScaledDotProductAttention")
    out = torch.empty_like(q)
    stored = [x.to("meta", DTYPES[trial.setup.dtype]) for x in (k, v)]
    count = copies_to_rotate(stored, trial.rotation)
    requests = [vino.request(compiled, inputs, out) for _ in range(count)]
    last = [vino.tensor(x) for x in inputs]
    if (old := problem.kv_len - step) > 0:
        # The first call on a new state moves it to a larger buffer, so that call is not timed.
        states = {"k": vino.tensor(k[:, :, : old - step]), "v": vino.tensor(v[:, :, : old - step])}
        earlier = [q, k[:, :, old - step : old], v[:, :, old - step : old], beams]
        before = [vino.tensor(x) for x in earlier + [x[..., :old] for x in mask]]

    def put_back(request: Any) -> None:
        request.reset_state()
        if old > 0:
            for state in request.query_state():
                state.state = states[state.name]
            request.set_input_tensors(dict(enumerate(before)))
            vino.infer(request)
            request.set_input_tensors(dict(enumerate(last)))

    calls_per_state = 1 if mask else max(1, problem.kv_len // 100 // step)

    def prepare(run: int) -> None:
        if run % (count * calls_per_state) == 0:
            for request in requests:
                put_back(request)

    # Only a call on the state as it was put back has the reference's result.
    errors: list[float] = []

    def first_error(_: object) -> float:
        errors.append(problem.error(out))
        return errors[0]

    prepare(0)
    reporter.ready(kernels)
    reporter.time_calls(trial, lambda run: vino.infer(requests[run % count]), first_error, prepare)


def _paged_model(vino: OpenVino, ragged: Ragged, heads: int, mods: Mods) -> Any:
    """Its inputs are q, new k, new v, the two caches, and the four of _page_inputs()."""
    ops, types, constant = vino.ops, vino.ov.Type, vino.constant
    _, kv_heads, _, dim = ragged.k.shape
    v_dim = ragged.v.shape[-1]
    widths = (heads * dim, kv_heads * dim, kv_heads * v_dim)
    parameters = [ops.parameter([-1, width], types.f32) for width in widths]
    parameters += [
        ops.parameter([-1] * 4, types.dynamic, name=f"{n}_cache.0") for n in ("key", "value")
    ]
    parameters += [ops.parameter([-1], types.i32) for _ in range(4)]

    def unused(*kinds: str) -> list[Any]:
        dtypes = {"ints": torch.int32, "floats": torch.float32}
        return [constant(0) if kind == "int" else constant([], dtypes[kind]) for kind in kinds]

    trees = [] if mods.tree is None else mods.tree.flatten().tolist() * len(ragged.q_lens)
    tree_starts = [] if mods.tree is None else starts([n * n for n in ragged.q_lens])
    settings = [
        constant(dim**-0.5, torch.float32),
        constant(mods.window),
        constant([] if mods.slopes is None else mods.slopes, torch.float32),
        constant(max(ragged.kv_lens)),
        *unused("ints"),  # Scores as an output.
        *unused("ints", "ints", "floats"),  # Rotation of the cache.
        *unused("floats", "int", "int"),  # Sparse attention.
        *unused("floats"),  # Sinks.
        *unused("int", "ints", "ints", "ints"),  # Eviction.
        *unused("ints"),  # Token types.
        constant(trees, torch.uint8),
        constant(tree_starts),
    ]
    node = vino.ov.op._PagedAttentionExtension([x.output(0) for x in parameters + settings])
    sizes = {
        "num_k_heads": kv_heads,
        "k_head_size": dim,
        "num_v_heads": kv_heads,
        "v_head_size": v_dim,
    }
    for name, size in sizes.items():
        node.get_rt_info()[name] = size
    return vino.ov.Model([node.output(0)], parameters)


def _page_inputs(
    q_lens: list[int], kv_lens: list[int], pages: list[torch.Tensor]
) -> list[torch.Tensor]:
    past = torch.tensor(kv_lens, dtype=torch.int32) - torch.tensor(q_lens, dtype=torch.int32)
    return [past, starts(q_lens), torch.cat(pages), starts([len(x) for x in pages])]


def _quantized_caches(vino: OpenVino, ragged: Ragged) -> list[torch.Tensor]:
    """Only the operator knows their format. It fills them here, with each page as a request."""
    pages, kv_heads, page_size, _ = ragged.k.shape
    model = _paged_model(vino, ragged, kv_heads, Mods(causal=True))
    compiled = vino.compile(model, KV_CACHE_PRECISION="u8")
    shapes = [compiled.input(i).get_partial_shape() for i in (3, 4)]
    caches = [
        torch.zeros(pages, *(n.get_length() for n in list(shape)[1:]), dtype=torch.uint8)
        for shape in shapes
    ]
    k, v = (pool.transpose(1, 2).flatten(2).flatten(0, 1) for pool in (ragged.k, ragged.v))
    lengths = [page_size] * pages
    table = _page_inputs(lengths, lengths, list(torch.arange(pages, dtype=torch.int32).split(1)))
    vino.infer(vino.request(compiled, [k, k, v, *caches, *table], torch.empty_like(v)))
    return caches


def _time_paged(problem: Problem | PagedProblem, trial: Trial, reporter: Reporter) -> None:
    mods, dtype = named_mods(problem), trial.setup.dtype
    mods.require_named()
    if mods.softcap or not mods.causal:
        raise CannotRunError("it cannot express the mods")
    vino = OpenVino(trial)
    if dtype == "bf16" and vino.precision != "bf16":
        raise CannotRunError("no kernel for this dtype or pattern on this CPU")
    ragged = to_ragged(problem, PAGE_SIZE)
    tokens, heads, _ = ragged.q.shape
    compiled = vino.compile(_paged_model(vino, ragged, heads, mods), KV_CACHE_PRECISION=dtype)
    if dtype in DTYPES:
        caches = [pool.to(DTYPES[dtype]).contiguous() for pool in (ragged.k, ragged.v)]
    else:
        caches = _quantized_caches(vino, ragged)
    new = [x.flatten(1).float() for x in (ragged.q, *map(ragged.new_tokens, (ragged.k, ragged.v)))]
    pages = [ragged.pages(request) for request in range(len(ragged.q_lens))]
    table = _page_inputs(ragged.q_lens, ragged.kv_lens, pages)
    out = torch.empty(tokens, heads * ragged.v.shape[-1])
    requests = [
        vino.request(compiled, x + table, out) for x in rotated(new + caches, trial.rotation)
    ]
    reporter.ready(_kernels(compiled, "PagedAttention"))
    reporter.time_calls(
        trial,
        lambda run: vino.infer(requests[run % len(requests)]),
        lambda _: token_error(problem, out),
    )


def time_attention(problem: Problem | PagedProblem, trial: Trial, reporter: Reporter) -> None:
    if isinstance(problem, PagedProblem) or trial.setup.form == "paged":
        _time_paged(problem, trial, reporter)
    else:
        (_time_sdpa if trial.setup.form == "SDPA" else _time_stateful)(problem, trial, reporter)


def time_linear(problem: LinearProblem, trial: Trial, reporter: Reporter) -> None:
    vino = OpenVino(trial)
    ops, x = vino.ops, problem.tensor("x").float().view(problem.sizes[0], -1)
    weight, scales = problem.weight(trial.setup.dtype)
    out = torch.empty(problem.sizes[:2])
    config = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0} if trial.setup.form == "x in f32" else {}
    requests = []
    for (copy,) in rotated([weight], trial.rotation):
        values = ops.convert(vino.ov.op.Constant(vino.tensor(copy), shared_memory=True), "f32")
        if scales is not None:
            values = ops.multiply(values, vino.constant(scales[:, None], torch.float32))
        rows = vino.parameter(x)
        product = ops.matmul(rows, values, transpose_a=False, transpose_b=True)
        compiled = vino.compile(vino.ov.Model([product], [rows]), **config)
        requests.append(vino.request(compiled, [x], out))
    reporter.ready(_kernels(compiled, "FullyConnected"))
    reporter.time_calls(
        trial, lambda run: vino.infer(requests[run % len(requests)]), lambda _: problem.error(out)
    )
