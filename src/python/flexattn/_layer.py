"""A whole attention layer on frozen weights, and its steps. Every array is on the host."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from flexattn import _core
from flexattn._arrays import (
    Array,
    ArrayLike,
    ArrayT,
    DTypeLike,
    Immutable,
    NumpyArray,
    Tensor,
    shape_of,
)
from flexattn._attention import compute
from flexattn._block_mask import BlockMask
from flexattn._cache import KvCache
from flexattn._errors import InvalidArgumentError
from flexattn._memory import Guard
from flexattn._mods import MaskMod, MaskModLike, ScoreMod, ScoreModLike
from flexattn._options import Execution, KeyValues, RaggedBatch, fields_of, guards_of
from flexattn._safetensors import Path, SafetensorsFile
from flexattn._weights import (
    Constants,
    FreezeOptions,
    FrozenWeight,
    freeze_fields,
    handle_of_weight,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class OutputOptions(Execution, total=False):
        out: Array | None
        out_dtype: DTypeLike


@dataclass(frozen=True)
class RmsNorm:
    """The settings of `rms_norm`."""

    eps: float = 1e-6
    """Added to the mean square."""
    one_plus_weight: bool = False
    """Multiplies by 1 + weight, as Gemma does."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary position embedding."""

    frequencies: ArrayLike
    """`[n]`: radians per position. The elements of a head after the first 2n do not change."""
    layout: Literal["half_split", "interleaved"] = "half_split"
    """Frequency i turns elements i and i + n, as in Llama, or 2i and 2i + 1, as in GPT-J."""
    factor: float = 1.0
    """Multiplies the sines and cosines, as YaRN's attention factor does."""
    original_length: int | None = None
    """A sequence longer than this has other frequencies, given by one of the next two fields."""
    long_frequencies: ArrayLike | None = None
    """`[n]`, as in LongRoPE."""
    dynamic_factor: float = 0.0
    """Dynamic NTK scaling: frequency i is divided by g^(i / (n - 1)), where g is
    1 + dynamic_factor * (length / original_length - 1)."""

    def _fields(self) -> dict[str, object]:
        if self.layout not in ("half_split", "interleaved"):
            raise InvalidArgumentError(f"layout is {self.layout!r}, not half_split or interleaved")
        fields = dict(vars(self))
        fields["interleaved"] = fields.pop("layout") == "interleaved"
        return fields


def rms_norm(
    x: ArrayT,
    weight: ArrayLike | None = None,
    norm: RmsNorm | None = None,
    **options: Unpack[OutputOptions],
) -> ArrayT:
    """x / sqrt(mean(x^2) + eps) * weight, for `[tokens, heads, dim]` or `[tokens, dim]`.

    The mean is over each head, or over all of a token's heads if `weight` is `[heads * dim]`.
    """
    fields = dict(options)
    return compute(
        x,
        lambda: shape_of(x, "x"),
        fields,
        False,
        lambda out: _core.rms_norm(x, weight, out, vars(norm or RmsNorm()), fields),
    )


def rotary_frequencies(dim: int, base: float = 10000.0) -> NumpyArray:
    """base^(-2i / dim), which turn the first `dim` elements of a head."""
    return Tensor(_core.rotary_frequencies(dim, base)).numpy()


def rotary(
    x: ArrayT, positions: ArrayLike, embedding: Rotary, **options: Unpack[OutputOptions]
) -> ArrayT:
    """Turns pairs of elements of `x`, which is as for `rms_norm`, by position * frequency."""
    fields = dict(options)
    return compute(
        x,
        lambda: shape_of(x, "x"),
        fields,
        False,
        lambda out: _core.rotary(x, positions, out, embedding._fields(), fields),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerConfig:
    """What a model's configuration says of a layer. Give a decoder's layer a causal mask."""

    heads: int
    """Query heads."""
    qk_dim: int
    """The size of a head of queries or keys."""
    kv_heads: int | None = None
    """The default is `heads`."""
    v_dim: int | None = None
    """The default is `qk_dim`."""
    norm: RmsNorm = RmsNorm()
    """For those of Q, K and V that have a norm weight."""
    rotary: Rotary | None = None
    """It comes after the norm."""
    score_mod: ScoreModLike | None = None
    """A function is traced once."""
    mask_mod: MaskModLike | None = None
    """Without a mask, a token also sees later ones."""
    block_mask: BlockMask | None = None
    """In place of `mask_mod`."""
    scale: float | None = None
    """The default is 1 / sqrt(qk_dim)."""
    shares_kv: bool = False
    """The layer projects Q alone, and attends to pages that another wrote in the same step."""

    def _fields(self) -> dict[str, object]:
        parts = {
            "norm": vars(self.norm),
            "rotary": self.rotary and self.rotary._fields(),
            "score_mod": None if self.score_mod is None else ScoreMod(self.score_mod),
            "mask_mod": None if self.mask_mod is None else MaskMod(self.mask_mod),
        }
        return fields_of(vars(self) | parts, None)


def _config_of(handle: _core.AttentionLayer) -> LayerConfig:
    fields = handle.config()
    frequencies, interleaved, factor, length, long, dynamic = fields["rotary"]
    fields["rotary"] = frequencies and Rotary(
        Tensor(frequencies).numpy(),
        "interleaved" if interleaved else "half_split",
        factor,
        length,
        long and Tensor(long).numpy(),
        dynamic,
    )
    fields["norm"] = RmsNorm(*fields["norm"])
    fields["mask_mod"] = MaskMod(fields["mask_mod"])
    fields["score_mod"] = fields["score_mod"] and ScoreMod(fields["score_mod"])
    return LayerConfig(**fields)


class LayerStep:
    """A step's requests, and where one layer's keys and values go.

    With `pages`, `batch.kv_lens` counts the new tokens, and `slots` defaults to where the page
    table puts them. Without, nothing is cached. `rotary_positions` is what the rotary embedding
    alone sees. `rotary_lengths` has the length of each request that chooses the frequencies of a
    Rotary with an `original_length`; the default is its largest position plus 1.
    """

    def __init__(
        self,
        batch: RaggedBatch,
        pages: KeyValues | None = None,
        *,
        slots: ArrayLike | None = None,
        rotary_positions: ArrayLike | None = None,
        rotary_lengths: ArrayLike | None = None,
    ) -> None:
        self._fields: dict[str, Any] = {
            "batch": vars(batch),
            "pages": None if pages is None else vars(pages),
            "slots": slots,
            "rotary_positions": rotary_positions,
            "rotary_lengths": rotary_lengths,
        }
        self._pages: KvCache | KeyValues | None = pages

    @staticmethod
    def of(
        cache: KvCache,
        layer: int,
        *,
        parents: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        share_prefixes: bool = False,
        rotary_positions: ArrayLike | None = None,
        rotary_lengths: ArrayLike | None = None,
    ) -> LayerStep:
        """Whichever step `cache` is in when this is used, for one of its layers."""
        batch = RaggedBatch([], parents=parents, positions=positions, share_prefixes=share_prefixes)
        step = LayerStep(batch, rotary_positions=rotary_positions, rotary_lengths=rotary_lengths)
        step._fields |= {"cache": cache._handle, "index": layer}
        step._pages = cache
        return step


def _effects(layer: AttentionLayer, pages: KvCache | KeyValues | None) -> dict[str, Any]:
    """What `compute` must be told of a layer's call."""
    if isinstance(pages, KvCache):
        return {"held": (*layer._held, pages._history), "written": (pages._history,)}
    return {"held": layer._held, "written": () if pages is None else vars(pages).values()}


_Source: TypeAlias = Constants | SafetensorsFile | Path | Sequence[SafetensorsFile | Path]


def _load_checkpoint(
    folder: SafetensorsFile | Path,
    layer: int,
    *,
    ignore_fields: Sequence[str] = (),
    **freeze: Unpack[FreezeOptions],
) -> tuple[_core.AttentionLayer, LayerConfig, list[Guard]]:
    handle = _core.AttentionLayer.load_checkpoint(
        folder._handle if isinstance(folder, SafetensorsFile) else os.fsencode(folder),
        operator.index(layer),
        freeze_fields(freeze),
        [ignore_fields] if isinstance(ignore_fields, str) else list(ignore_fields),
    )
    return handle, _config_of(handle), []


def _load_with_config(
    source: _Source,
    prefix: str,
    config: LayerConfig,
    *,
    names: Mapping[str, str] | None = None,
    ignore_unused: bool = False,
    ignore_config: bool = False,
    **freeze: Unpack[FreezeOptions],
) -> tuple[_core.AttentionLayer, LayerConfig, list[Guard]]:
    found: _core.Constants | list[_core.SafetensorsFile]
    if isinstance(source, Constants):
        found = source._checked()
    else:
        is_one = isinstance(source, SafetensorsFile | str | bytes | os.PathLike)
        files: Any = [source] if is_one else source
        found = [
            (file if isinstance(file, SafetensorsFile) else SafetensorsFile(file))._handle
            for file in files
        ]
    fields = config._fields()
    handle = _core.AttentionLayer.load(
        found,
        prefix,
        fields,
        dict(names or {}),
        freeze_fields(freeze),
        ignore_unused,
        ignore_config,
    )
    return handle, config, guards_of(fields)


class AttentionLayer(Immutable):
    """QKV projection, Q and K norm, rotary embedding, cache write, attention, output projection.

    `qkv` holds all of Q's rows, then K's, then V's. The other arrays are copied. Immutable.
    """

    def __init__(
        self,
        config: LayerConfig,
        qkv: FrozenWeight,
        output: FrozenWeight,
        *,
        qkv_bias: ArrayLike | None = None,
        output_bias: ArrayLike | None = None,
        q_norm: ArrayLike | None = None,
        k_norm: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        v_norm: ArrayLike | None = None,
    ) -> None:
        arrays = {
            "qkv_bias": qkv_bias,
            "output_bias": output_bias,
            "q_norm": q_norm,
            "k_norm": k_norm,
            "sinks": sinks,
            "v_norm": v_norm,
        }
        weights = handle_of_weight(qkv, "qkv"), handle_of_weight(output, "output")
        fields = config._fields()
        self._adopt(_core.AttentionLayer.make(fields, *weights, arrays), config, guards_of(fields))

    def _adopt(self, handle: _core.AttentionLayer, config: LayerConfig, held: list[Guard]) -> None:
        self._handle, self._held = handle, held
        self.config = config
        self.qkv, self.output = map(FrozenWeight, handle.projections())

    @property
    def window(self) -> int | None:
        """By the checkpoint's config.json, the most keys that a query sees: the window for the
        layer's cache group. None if it sees all."""
        return self._handle.window()

    @property
    def kv_source(self) -> int | None:
        """By config.json, the layer whose pages this one runs on, if its config has `shares_kv`."""
        return self._handle.kv_source()

    def with_config(self, config: LayerConfig) -> AttentionLayer:
        """A layer of the same weights, for example with other mods."""
        layer, fields = type(self).__new__(type(self)), config._fields()
        layer._adopt(self._handle.with_config(fields), config, guards_of(fields))
        return layer

    @staticmethod
    def count(folder: Path) -> int:
        """How many layers the config.json of a checkpoint's folder announces."""
        return _core.AttentionLayer.count(os.fsencode(folder))

    @overload
    @classmethod
    def load(
        cls,
        folder: SafetensorsFile | Path,
        layer: int,
        *,
        ignore_fields: Sequence[str] = (),
        **freeze: Unpack[FreezeOptions],
    ) -> AttentionLayer: ...

    @overload
    @classmethod
    def load(
        cls,
        source: _Source,
        prefix: str,
        config: LayerConfig,
        *,
        names: Mapping[str, str] | None = None,
        ignore_unused: bool = False,
        ignore_config: bool = False,
        **freeze: Unpack[FreezeOptions],
    ) -> AttentionLayer: ...

    @classmethod
    def load(cls, *args: Any, **options: Any) -> AttentionLayer:
        """`load(folder, layer)` reads a layer of a Hugging Face checkpoint, as its config.json
        describes it. A model type or field that is not implemented is an UnsupportedError, unless
        the field is one of `ignore_fields`.

        `load(source, prefix, config)` reads the tensors whose names start with `prefix`, such as
        "model.layers.5.self_attn.", from files or a store. `names` replaces what follows the prefix
        for any of q, k, v, qkv, output, q_norm, k_norm and sinks. Without `ignore_unused`, a tensor
        that the layer would not use is an error. Without `ignore_config`, so is a config that the
        checkpoint's config.json contradicts.
        """
        has_prefix = "prefix" in options or (len(args) > 1 and isinstance(args[1], str))
        load: Any = _load_with_config if has_prefix else _load_checkpoint
        layer = cls.__new__(cls)
        layer._adopt(*load(*args, **options))
        return layer

    def _shape_for(self, x: Array) -> tuple[int, int]:
        return shape_of(x, "x", 2)[0], self.output.shape[0]

    def __call__(
        self,
        x: ArrayT,
        step: LayerStep | None = None,
        *,
        residual: Array | None = None,
        **options: Unpack[OutputOptions],
    ) -> ArrayT:
        """Runs the layer on `[tokens, width]`, and stores the new keys and values. Without a step
        the tokens are one request, and nothing is cached."""
        step = step or LayerStep(RaggedBatch([0, self._shape_for(x)[0]]))
        fields = {**options, "residual": residual}
        return compute(
            x,
            lambda: self._shape_for(x),
            fields,
            False,
            lambda out: self._handle.forward(x, step._fields, out, fields),
            **_effects(self, step._pages),
        )


class LayerPlan:
    """A checked and scheduled step, to be run for each layer that shares its page table.

    It serves every layer with the same heads, head sizes and mods.
    """

    def __init__(
        self, layer: AttentionLayer, x: Array, step: LayerStep, **execution: Unpack[Execution]
    ) -> None:
        self._handle = _core.LayerPlan()
        self.replan(layer, x, step, **execution)

    def replan(
        self, layer: AttentionLayer, x: Array, step: LayerStep, **execution: Unpack[Execution]
    ) -> None:
        """Plans another step in this plan's memory."""
        for guard in layer._held:
            guard.check()
        self._handle.replan(layer._handle, x, step._fields, execution)

    def run(
        self,
        layer: AttentionLayer,
        x: ArrayT,
        pages: KvCache | KeyValues | None = None,
        index: int | None = None,
        *,
        residual: Array | None = None,
        out: Array | None = None,
        out_dtype: DTypeLike = None,
    ) -> ArrayT:
        """Runs `layer` on its pages, or on layer `index` of a cache that is in the planned step."""
        if isinstance(pages, KvCache) != (index is not None):
            raise TypeError("give an index with a KvCache, and only with one")
        step: dict[str, object] = {"index": index}
        if isinstance(pages, KvCache):
            step["cache"] = pages._handle
        elif pages is not None:
            step["pages"] = vars(pages)
        fields = {"residual": residual, "out": out, "out_dtype": out_dtype}
        return compute(
            x,
            lambda: layer._shape_for(x),
            fields,
            False,
            lambda result: self._handle.run(layer._handle, x, step, result, fields),
            **_effects(layer, pages),
        )

    def explain(self) -> str:
        """Plan.explain for its attention."""
        return self._handle.explain()
