"""Gives tiny checkpoints to vLLM's own model classes and loaders, on a CPU.

usage: make vllm-check [ARGS="TYPE... --again"]

The weights that vLLM ends up with must be those that it gets from the bf16 original, within e4m3's
rounding. No forward pass is run, and the choice of GPU kernels is stubbed.
"""

import copy
import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import octavo
from forks import Result, argument_parser, described, run_all
from octavo._models.checkpoint.names import Names
from octavo._tools.cli import app
from sweep_checkpoints import FORMATS, Misread, is_within_rounding, real_values, report, warm_up
from tiny_models import class_names, model_types, tiny_model

Writer = Callable[[Path], object]
"""Writes a checkpoint to the folder, and returns an exit status or None."""

_QUANTIZATION = "vllm.model_executor.layers.quantization"
_CT = "compressed_tensors"
_KERNEL = mock.MagicMock()
_CHOOSERS = {
    "fp8.init_fp8_linear_kernel": _KERNEL,
    "fp8.select_fp8_moe_backend": (_KERNEL, _KERNEL),
    f"{_CT}.schemes.{_CT}_w8a8_fp8.init_fp8_linear_kernel": _KERNEL,
    f"{_CT}.{_CT}_moe.{_CT}_moe_w8a8_fp8.select_fp8_moe_backend": (_KERNEL, _KERNEL),
    f"{_CT}.{_CT}.CompressedTensorsConfig._check_scheme_supported": True,
}


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def _start_rank(folder: Path) -> None:
    config, distributed = _vllm("config"), _vllm("distributed")
    with config.set_current_vllm_config(config.VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/rank", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)


def _weights(folder: Path) -> dict[str, Tensor]:
    """The parameters of vLLM's model after loading. What no file filled is NaN."""
    configs, loader = _vllm("config"), _vllm("model_executor.model_loader.utils")
    settings = configs.ModelConfig(
        str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True
    )
    config = configs.VllmConfig(model_config=settings)
    with (
        configs.set_current_vllm_config(config),
        _vllm("utils.torch_utils").set_default_torch_dtype(torch.bfloat16),
    ):
        model = loader.initialize_model(config)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)
        model.load_weights(iter(load_file(folder / "model.safetensors").items()))
    state = {name: each.data for name, each in model.named_parameters()}
    for name, layer in model.named_modules():
        scale = state.get(f"{name}.weight_scale")
        # One scale for each of the layers that it has joined.
        if scale is not None and scale.dim() == 1:
            widths = torch.tensor(layer.logical_widths)
            state[f"{name}.weight_scale"] = scale.repeat_interleave(widths)[:, None]
    return real_values(state)


def _outcome(write: Writer, folder: Path, expected: dict[str, Tensor]) -> str:
    try:
        if write(folder):
            return "refused: by the command"
    except ValueError as error:
        if not str(error).startswith("octavo.save:"):
            raise
        return f"refused: {error}"
    actual = _weights(folder)
    for name, tensor in expected.items():
        if not is_within_rounding(actual[name].nan_to_num(), tensor.nan_to_num()):
            raise Misread(f"{name} has other values")
    return "right"


def _writers(model: Any, plain: Path) -> dict[str, Writer]:
    def quantize(*options: str) -> Writer:
        arguments = ["quantize", "--device=cpu", *options, str(plain)]
        return lambda out: app([*arguments, str(out)], standalone_mode=False)

    def save_again(out: Path) -> object:
        if not (status := quantize()(out.with_name("first"))):
            octavo.save(octavo.load(out.with_name("first")), out)
        return status

    writers: dict[str, Writer] = {
        **{format: partial(octavo.save, model, format=format) for format in FORMATS},
        "loaded and saved": save_again,
    }
    # These take other paths only in a mixture.
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        trained = octavo.convert(copy.deepcopy(model), "tensorwise", force=True)
        writers |= {
            "by tensor": quantize("--granularity=tensor"),
            "trained tensorwise": partial(octavo.save, trained),
            "experts skipped": quantize("--skip=*.experts"),
            "experts skipped in fp8": quantize("--skip=*.experts", "--format=fp8"),
        }
    if any(name.endswith(".k_proj") for name, _ in model.named_modules()):
        writers["k skipped"] = quantize("--skip=*.k_proj")
    return writers


def _add_published_fields(model: Any) -> None:
    """vLLM reads these from a mixture's config, and transformers has no default for them."""
    config = model.config.get_text_config()
    fields: dict[str, object] = {"norm_topk_prob": True}
    if config.model_type.startswith(("glm4_moe", "glm4v_moe", "minimax_m2")):
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        fields |= {"head_dim": width, "rotary_dim": width, "first_k_dense_replace": 1}
    if any(key.endswith("e_score_correction_bias") for key in model.state_dict()):
        fields |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "use_routing_bias": True}
    config.update({key: value for key, value in fields.items() if not hasattr(config, key)})


def _write_original(model: Any, folder: Path) -> None:
    """As a publisher would. transformers saves some models in a form that it only reads."""
    names = Names(model)
    tied = names.tied_keys()
    state = {
        key: each.data.mT if each.dim() == 3 and names.is_published_transposed(key) else each.data
        for key, each in names.state.items()
        if key not in tied
    }
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    transposed = {key: state.pop(key) for key in list(state) if names.is_published_transposed(key)}
    tensors = names.published(state) | transposed
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def check(model_type: str, folder: Path) -> Result:
    try:
        model = tiny_model(model_type).model.bfloat16()
        _add_published_fields(model)
        _write_original(model, folder / "plain")
        _start_rank(folder)
        expected = _weights(folder / "plain")
    # A constructor fails with any kind of error.
    except Exception as error:
        return {"bf16": f"not loaded: {described(error)}"}
    result = {"bf16": "loaded"}
    for name, write in _writers(model, folder / "plain").items():
        try:
            result[name] = _outcome(write, folder / name, expected)
        except Exception as error:
            result[name] = f"wrong: {described(error)}"
    return result


def _served_types() -> list[str]:
    """Those whose class vLLM lists."""
    served = _vllm("model_executor.models.registry").ModelRegistry.models
    return [name for name in model_types() if served.keys() & class_names(name)[:1]]


def main() -> int:
    parser = argument_parser(__doc__)
    options = parser.parse_args()
    warm_up()
    for name, choice in _CHOOSERS.items():
        mock.patch(f"{_QUANTIZATION}.{name}", return_value=choice).start()
    # It sets up a worker for the CPU's kernels, which this package lacks.
    mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config").start()
    torch.ops._C = mock.MagicMock()  # type: ignore[attr-defined]
    # Each type has a process of its own already.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f()).start()
    for name in ("model_loader.utils", "models.llama", "models.qwen3_vl"):
        _vllm(f"model_executor.{name}")
    results = run_all(
        check,
        options.types or _served_types(),
        Path("build/vllm-check"),
        options.again,
        options.jobs,
    )
    return report(results)


if __name__ == "__main__":
    sys.exit(main())
