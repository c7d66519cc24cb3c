"""What earlier releases stored still opens, and gives the results that they gave."""

import json
import pickle

import needs
import pytest
from manual import ROOT

torch = needs.package("torch")

import stored_samples  # noqa: E402

import flexattn  # noqa: E402
from flexattn.torch import BlockMask, flex_attention, noop_mask  # noqa: E402

FOLDER = ROOT / "tests/stored/601ad65"
STORED = torch.load(FOLDER / "expected.pt")
ARRAYS, RESULTS = STORED["arrays"], STORED["results"]
needs_the_writers_pytorch = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="PyTorch 2.16 exported the stored programs"
)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=3e-5, atol=3e-5, check_dtype=False)


def test_a_safetensors_file():
    path = FOLDER / "arrays.safetensors"
    torch.testing.assert_close(flexattn.load_safetensors(path, "torch"), ARRAYS, rtol=0, atol=0)
    assert flexattn.SafetensorsFile(path).metadata == {"made by": "flexattn"}


@pytest.mark.parametrize("entry", json.loads((FOLDER / "texts.json").read_text()))
def test_mod_text_as_written_and_as_printed(entry):
    for text in (entry["text"], entry["printed"]):
        _, out = stored_samples.with_text(entry | {"text": text}, ARRAYS)
        assert_near(out, RESULTS[entry["text"]])


def test_masks_in_every_state():
    mods = [stored_samples.Documents, stored_samples.causal, stored_samples.second_row, noop_mask]
    with torch.serialization.safe_globals([BlockMask, *mods]):
        masks = list(torch.load(FOLDER / "masks.pt").items())
    masks.append(("tables", pickle.loads((FOLDER / "mask.pickle").read_bytes())))
    assert len(masks) == 14
    for name, stored in masks:
        for mask in (stored, stored.to("cpu"), pickle.loads(pickle.dumps(stored))):
            assert_near((stored_samples.with_mask(mask, ARRAYS), mask.to_dense()), RESULTS[name])


@needs_the_writers_pytorch
@pytest.mark.parametrize("name", ["mods", "kinds", "inference"])
def test_exported_programs(name):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    assert_near(stored_samples.with_program(program, ARRAYS, name != "inference"), RESULTS[name])
    if name == "inference":
        with pytest.raises(flexattn.UnsupportedError, match="gradients disabled"):
            stored_samples.with_program(program, ARRAYS, True)


@needs_the_writers_pytorch
def test_files_that_each_hold_one_thing():
    x, expected = torch.load(FOLDER / "values.pt")
    text = (FOLDER / "score_mod.txt").read_text()
    mask = torch.load(FOLDER / "mask.pt", weights_only=False)
    results = {
        "mod-text": flexattn.attention(x, x, x, score_mod=text),
        "saved-mask": flex_attention(x, x, x, block_mask=mask),
        "exported": torch.export.load(FOLDER / "program.pt2").module()(x),
    }
    assert_near(results, expected)
