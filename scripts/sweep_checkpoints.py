"""Writes a tiny model of every type that transformers has, and reads it back with each reader.

usage: make sweep [ARGS="TYPE... --again --width 192"]

Each weight must come back within e4m3's rounding, and the output within FP8's error. Results are
kept in build/, and a second run repeats only what was wrong.
"""

import collections
import copy
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor

import octavo
from forks import Result, argument_parser, described, run_all, word_of
from octavo._tools.cli import app
from tiny_models import Tiny, model_types, output_of, tiny_model, transformers

FORMATS = ("compressed-tensors", "fp8")
_MIN_LIMIT = 0.05


class Misread(Exception):
    pass


def real_values(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With FP8 weights times their scales, which are by rows or by whole blocks."""
    values = dict(state)
    for key, codes in state.items():
        if codes.dtype == torch.float8_e4m3fn and codes.numel():
            scale = state.get(f"{key}_scale", state.get(f"{key}_scale_inv"))
            if scale is None:
                raise Misread(f"{key} has no scale")
            scale = torch.atleast_2d(scale.float())
            for axis in (-2, -1):
                scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
            values[key] = codes.float() * scale
    return values


def is_within_rounding(actual: Tensor, original: Tensor) -> bool:
    """Half a step of e4m3, normal or subnormal, and one of bf16, which some readers go through."""
    if actual.shape != original.shape:
        return False
    if not actual.numel() or torch.allclose(
        actual.to(original.dtype), original, 0, 0, equal_nan=True
    ):
        return True
    size = original.float().abs()
    bound = size * (2**-4 + 2**-7) + size.max() * 2**-10 / 224
    return bool(((actual.float() - original).abs() <= bound).all())


def _restacked(values: dict[str, Tensor], key: str) -> Tensor:
    """transformers holds Llama 4's experts apart for compressed-tensors."""
    stack, _, name = key.rpartition(".")
    parts, matrices = name.removesuffix("_proj").split("_"), list[Tensor]()
    while f"{stack}.{len(matrices)}.{parts[0]}_proj.weight" in values:
        names = [f"{stack}.{len(matrices)}.{part}_proj.weight" for part in parts]
        matrices.append(torch.cat([values[each] for each in names]).T)
    if not matrices:
        raise Misread(f"{key} is gone")
    return torch.stack(matrices)


def _compare_weights(model: Any, original: Any) -> None:
    values = real_values(model.state_dict())
    for key, tensor in original.state_dict().items():
        if not is_within_rounding(
            values[key] if key in values else _restacked(values, key), tensor
        ):
            raise Misread(f"{key} has other values")


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.double().norm())


class Reference:
    """The float model, and how far noise of FP8's size in its weights moves its output."""

    def __init__(self, tiny: Tiny) -> None:
        self.model, self.inputs = tiny
        if self.inputs is not None:
            self.output = output_of(self.model, self.inputs)

    def _limits(self, inputs: dict[str, Tensor]) -> Iterator[float]:
        """From several draws, since an output jumps where a model rounds or picks a top k."""
        for seed in range(4):
            torch.manual_seed(seed)
            noisy = copy.deepcopy(self.model)
            for parameter in noisy.parameters():
                if parameter.dim() in (2, 3) and parameter.is_floating_point():
                    parameter.data *= 1 + 0.04 * torch.randn_like(parameter)
            yield _MIN_LIMIT + 3 * _error(output_of(noisy, inputs), self.output)

    def compare(self, model: Any, can_run: bool = True) -> None:
        _compare_weights(model, self.model)
        if self.inputs is not None and can_run:
            error = _error(output_of(model, self.inputs), self.output)
            if not any(error <= limit for limit in chain([_MIN_LIMIT], self._limits(self.inputs))):
                raise Misread(
                    f"the output is off by {error:.2f}, which FP8's noise doesn't explain"
                )


def _from_pretrained(reference: Reference, folder: Path, can_run: bool = True) -> None:
    model, report = type(reference.model).from_pretrained(folder, output_loading_info=True)
    for key in report["missing_keys"]:
        if re.search(r"_scale(_inv)?$", key):
            raise Misread(f"{key} is missing")
    reference.compare(model, can_run)


def _as_on_a_gpu(reference: Reference, folder: Path) -> None:
    """There transformers keeps 'fp8' in layers of its own, where on a CPU it dequantizes."""
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    with mock.patch(f"{quantizer}.validate_environment"):
        _from_pretrained(reference, folder, can_run=False)


def _load(reference: Reference, folder: Path) -> None:
    reference.compare(octavo.load(folder))


def _fault(read: Callable[[Reference, Path], None], reference: Reference, folder: Path) -> str:
    try:
        read(reference, folder)
    # A reader fails with any kind of error.
    except Exception as error:
        return f"{read.__name__.strip('_')}, {described(error)}"
    return ""


def _contents(folder: Path) -> object:
    tensors = load_file(folder / "model.safetensors").items()
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    return settings, {
        name: each.flatten().view(torch.uint8).numpy().tobytes() for name, each in tensors
    }


def _outcome(reference: Reference, format: str, plain: Path, is_sound: bool) -> str:
    """transformers is asked only if it `is_sound`: if it reads its own float checkpoint back."""
    saved, converted = plain.with_name(f"saved-{format}"), plain.with_name(f"converted-{format}")
    try:
        octavo.save(reference.model, saved, format=format)
    except ValueError as error:
        if not str(error).startswith("octavo.save:"):
            raise
        return f"refused: {error}"
    readers, folders = [_load], [saved]
    if is_sound:
        readers += [_from_pretrained, _as_on_a_gpu] if format == "fp8" else [_from_pretrained]
        arguments = ["quantize", str(plain), str(converted), "--device=cpu", f"--format={format}"]
        if app(arguments, standalone_mode=False):
            return "wrong: octavo quantize refuses what save writes"
        if _contents(converted) != _contents(saved):
            folders.append(converted)
    for folder in folders:
        for read in readers:
            if fault := _fault(read, reference, folder):
                return f"wrong: {folder.name}, {fault}"
    tensors = load_file(saved / "model.safetensors").values()
    has_fp8 = any(each.dtype == torch.float8_e4m3fn for each in tensors)
    return "right" if has_fp8 else "right, all in float"


def _round_trip(reference: Reference, folder: Path) -> None:
    reference.model.save_pretrained(folder)
    _from_pretrained(reference, folder)


def check(model_type: str, folder: Path, width: int = 128) -> Result:
    try:
        reference = Reference(tiny_model(model_type, width))
    # A constructor fails with any kind of error.
    except Exception as error:
        return {"float": f"not built: {described(error)}"}
    result = {"float": "built, but not run" if reference.inputs is None else "built and run"}
    if fault := _fault(_round_trip, reference, folder / "plain"):
        result["transformers"] = f"fails on its own float checkpoint: {fault}"
    for format in FORMATS:
        try:
            result[format] = _outcome(reference, format, folder / "plain", not fault)
        except Exception as error:
            result[format] = f"wrong: {described(error)}"
    return result


def report(results: dict[str, Result]) -> int:
    """Prints what was wrong and the counts, and returns the exit status."""
    outcomes = [(name, *each) for name, result in results.items() for each in result.items()]
    wrong = [each for each in outcomes if word_of(each[2]) == "wrong"]
    for name, key, outcome in wrong:
        print(f"{name}, {key}: {outcome}")
    counts = collections.Counter((key, word_of(outcome)) for _, key, outcome in outcomes)
    for (key, word), count in sorted(counts.items()):
        print(f"{count:5}  {key}: {word}")
    print(f"{len(results)} types, {len(wrong)} wrong, with transformers {transformers.__version__}")
    return int(bool(wrong))


def warm_up() -> None:
    """Imports and caches take several times as long as a check, so the forks inherit them."""
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        check("mixtral", Path(folder))


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--width", type=int, default=128)
    options = parser.parse_args()
    folder = Path(f"build/sweep-{options.width}")
    warm_up()
    results = run_all(
        lambda name, scratch: check(name, scratch, options.width),
        options.types or model_types(),
        folder,
        options.again,
        options.jobs,
    )
    return report(results)


if __name__ == "__main__":
    sys.exit(main())
