#!/usr/bin/env python3
"""Saves one attention layer of a pretrained model, to check `flexattn run` on real tensors.

    pip install torch transformers safetensors
    python examples/save_layer.py save layer.safetensors
    build/flexattn run layer.safetensors -o out.safetensors --mask 'q >= kv' --check --explain
    python examples/save_layer.py compare layer.safetensors out.safetensors

The file holds q, k and v in bf16, after the rotary embedding, and `expected`: what the model's own
attention makes of them in float32, before the output projection.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
BLOCK = 128
# Rounding the output to bf16 alone costs about 1.7e-3.
MAX_RELATIVE_ERROR = 3e-3

TEXT = """\
The ferry to the outer islands leaves at seven, or whenever the mail arrives, whichever is later.
Regular passengers know this, and bring breakfast. They sit on the crates of tinned fruit and
engine oil that are stacked along the quay, and they watch the road for the red van, while the
visitors stand at the gangway with their tickets in their hands and look at the clock.

The crossing takes three hours in fair weather. For the first hour the boat keeps close to the
mainland, past a quarry, a ruined chapel and a row of cottages that were built for the quarrymen
and are now let by the week. Then it rounds the lighthouse and meets the swell, and the
conversation in the saloon becomes quieter. The mate goes round with a kettle. He has worked on
this route for thirty-one years, and he claims that he can tell where the boat is, with his eyes
shut, from the way that the cups slide across the tables.

There are four islands, and two of them have piers. At the other two the ferry stops in the bay,
and somebody comes out in an open boat to collect whatever has been ordered: flour, a washing
machine, a ram, the dentist. Nothing is signed for. If a parcel goes to the wrong island it is
simply put back on board on Thursday, usually with a note, and sometimes with a jar of jam by way
of an apology for having opened it.

The council has twice proposed a faster boat, which would make the trip in ninety minutes and
keep to a printed timetable. Both times the islanders voted against it. The engineers who had come
to explain the plan were puzzled, until the schoolteacher pointed out that the faster boat had no
room for a ram, and that it would not wait for the mail. They went home on the evening sailing,
which left forty minutes late because the dentist had not quite finished.
"""


def load_model(names: list[str]) -> tuple[str, Any, Any]:
    """The first of `names` that is available, with its tokenizer."""
    from transformers import AutoModel, AutoTokenizer

    for name in names:
        try:
            model = AutoModel.from_pretrained(
                name, dtype=torch.float32, attn_implementation="record"
            )
            return name, model.eval(), AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"cannot load {name}: {error}", file=sys.stderr)
    sys.exit("no model could be loaded")


def token_ids(args: argparse.Namespace, name: str, model: Any, tokenizer: Any) -> list[int]:
    """The text's tokens. Also checks that the model has the layer."""
    if not 0 <= args.layer < model.config.num_hidden_layers:
        sys.exit(f"{name} has layers 0 to {model.config.num_hidden_layers - 1}, not {args.layer}")
    text = args.text.read_text(encoding="utf-8") if args.text else TEXT
    return list(tokenizer(text).input_ids[: model.config.max_position_embeddings])


def save(args: argparse.Namespace) -> None:
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    tensors: dict[str, torch.Tensor] = {}
    command = f"build/flexattn run {args.file} -o out.safetensors --mask 'q >= kv'"

    def record(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        nonlocal command
        if module.layer_idx != args.layer:
            return sdpa_attention_forward(module, q, k, v, mask, **options)
        if options.get("sliding_window") or options.get("softcap"):
            sys.exit("this script handles plain causal attention only")
        q, k, v = (tensor.bfloat16().contiguous() for tensor in (q, k, v))
        result = sdpa_attention_forward(module, q.float(), k.float(), v.float(), mask, **options)
        tensors.update(q=q, k=k, v=v, expected=result[0].transpose(1, 2).contiguous())
        if options.get("scaling") not in (None, q.size(-1) ** -0.5):
            command += f" --scale {options['scaling']}"
        return result

    AttentionInterface.register("record", record)
    name, model, tokenizer = load_model([args.model] if args.model else MODELS)
    ids = token_ids(args, name, model, tokenizer)
    if len(ids) % BLOCK == 0:
        ids = ids[:-1]  # A ragged last block is the harder case.
    if len(ids) < 2:
        sys.exit("the text is too short")
    with torch.no_grad():
        model(torch.tensor([ids]), use_cache=False)

    save_file(tensors, args.file, metadata={"model": name, "layer": str(args.layer)})
    shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in tensors.items())
    print(f"{name}, layer {args.layer}, {len(ids)} tokens: {shapes}\nNext: {command}")


def compare(args: argparse.Namespace) -> None:
    expected = load_file(args.file)["expected"].double()
    out = load_file(args.out)["out"].double()
    if out.shape != expected.shape:
        sys.exit(f"out is {list(out.shape)}, but the layer's output is {list(expected.shape)}")
    error = out - expected
    relative = (error.norm() / expected.norm()).item()
    print(f"relative L2 error {relative:.2e}, largest error {error.abs().max().item():.2e}")
    if not relative < MAX_RELATIVE_ERROR:
        sys.exit(f"that is not the layer's output: the limit is {MAX_RELATIVE_ERROR:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, dest="command")

    saving = commands.add_parser("save", help="run the model and save one layer's q, k and v")
    saving.set_defaults(action=save)
    saving.add_argument("file", type=Path)
    saving.add_argument("--model", help=f"a name or folder (default: {', else '.join(MODELS)})")
    saving.add_argument("--layer", type=int, default=5, help="from 0 (default: 5)")
    saving.add_argument("--text", type=Path, help="a text file (default: a short story)")

    comparing = commands.add_parser("compare", help="compare flexattn's output with the layer's")
    comparing.add_argument("file", type=Path, help="what `save` wrote")
    comparing.add_argument("out", type=Path, help="what `flexattn run` wrote")
    comparing.set_defaults(action=compare)

    args = parser.parse_args()
    try:
        args.action(args)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
