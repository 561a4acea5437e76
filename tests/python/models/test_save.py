"""`save`: what it writes, and what it leaves when it fails."""

import copy
import errno
import fcntl
import json
import os
import re
import resource
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import octavo
from checkpoints import WIDE, contents, read_tensors, write_checkpoint
from checks import assert_same_bits, pattern
from decoders import decoder, step, token_ids
from frozen import BLOCK, assert_same_state, frozen
from mixtures import mixture
from octavo._models.checkpoint import staging, writer
from samples import RECIPES, each

MODELS = {
    "llama": lambda: decoder(**WIDE).bfloat16(),
    "odd widths": lambda: decoder(intermediate_size=200),
    "tied": lambda: decoder("gemma", **WIDE),
    "mixtral": lambda: mixture("mixtral", **WIDE),
    "deepseek": lambda: mixture("deepseek_v3"),
}
BY_ROWS = [(name, "row", "compressed-tensors") for name in MODELS]
DENSE = [(name, "tensor", "compressed-tensors") for name in ("llama", "odd widths", "tied")]
BY_BLOCKS = [(name, BLOCK, "fp8") for name in ("llama", "tied", "mixtral")]


@each(
    "name, granularity, format",
    [*BY_ROWS, *DENSE, *BY_BLOCKS, ("llama", BLOCK, "compressed-tensors")],
)
def test_saving_and_loading_keeps_every_bit(device, tmp_path, name, granularity, format):
    model = frozen(MODELS[name]().to(device), granularity)
    octavo.save(model, tmp_path, format=format)
    loaded = octavo.load(tmp_path, device=device)
    assert_same_state(loaded, model)
    # A model that is cast rounds its rotary frequencies too.
    loaded.to(model.dtype).set_attn_implementation(model.config._attn_implementation)
    assert_same_bits(step(loaded)["logits"], step(model)["logits"])


def wide_mixture():
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    return mixture("qwen2_moe", **WIDE, **widths)


@each("kind", ["static", "channel", "deepseek"])
def test_a_loaded_checkpoint_is_written_as_it_came(tmp_path, kind):
    write_checkpoint(wide_mixture(), tmp_path / "in", kind)
    format = "fp8" if kind == "deepseek" else "compressed-tensors"
    octavo.save(octavo.load(tmp_path / "in"), tmp_path / "out", format=format)
    before, after = read_tensors(tmp_path / "in"), read_tensors(tmp_path / "out")
    assert after.keys() == before.keys()
    for name, tensor in before.items():
        assert_same_bits(after[name], torch.atleast_1d(tensor), name)


def test_layers_of_several_kinds_and_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 20_000)
    model = frozen(wide_mixture(), BLOCK, filter=lambda _, name: "shared" in name)
    octavo.freeze(model, "tensor", filter=lambda _, name: name.endswith("o_proj"))
    octavo.save(model, tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3
    assert_same_state(octavo.load(tmp_path), model)


@each("format, granularity", [("compressed-tensors", "row"), ("fp8", BLOCK)])
def test_a_model_that_is_not_frozen_is_quantized_on_the_way(tmp_path, format, granularity):
    model = mixture(**WIDE)
    before = copy.deepcopy(model)
    octavo.save(model, tmp_path, format=format)
    assert_same_state(model, before)
    assert_same_state(octavo.load(tmp_path), frozen(model, granularity))


@each("recipe", RECIPES)
def test_a_converted_model_is_written_as_it_trained(device, tmp_path, recipe):
    model = octavo.convert(mixture(device=device, **WIDE), recipe, force=True).eval()
    octavo.save(model, tmp_path, format="fp8" if recipe == "blockwise" else "compressed-tensors")
    with torch.no_grad():
        ids = token_ids(device)
        assert_same_bits(octavo.load(tmp_path, device=device)(ids).logits, model(ids).logits)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    model = frozen(decoder())
    with pytest.raises(ValueError, match=pattern("save: model.layers.0.…is scaled by 'row', but")):
        octavo.save(model, tmp_path / "out", format="fp8")
    with pytest.raises(ValueError, match=pattern("save: format is 'gguf'")):
        octavo.save(model, tmp_path / "out", format="gguf")
    with pytest.raises(TypeError, match=pattern("save: model is a Linear")):
        octavo.save(model.lm_head, tmp_path / "out")
    model.model.layers[0].mlp.down_proj.weight_scale[0] = torch.nan
    with pytest.raises(ValueError, match=pattern("save: …down_proj.weight has a NaN")):
        octavo.save(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def existing(tmp_path):
    """A sharded checkpoint, with other files around it."""
    folder = tmp_path / "out"
    with mock.patch.object(writer, "MAX_SHARD_BYTES", 20_000):
        octavo.save(decoder(), folder)
    (folder / "notes").mkdir()
    for name in ("tokenizer.json", "notes/run.txt"):
        (folder / name).write_text("{}")
    return folder


@each("can_exchange", [True, False])
def test_a_checkpoint_is_replaced_only_when_asked_and_other_files_stay(
    existing, monkeypatch, can_exchange
):
    model, before = frozen(decoder()), contents(existing)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        octavo.save(model, existing)
    assert contents(existing) == before
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    octavo.save(model, existing, overwrite=True)
    assert_same_state(octavo.load(existing), model)
    kept = {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "notes/run.txt",
    }
    assert set(map(str, contents(existing))) == kept
    assert list(existing.parent.iterdir()) == [existing]
    assert len({(existing / name).stat().st_mode for name in kept}) == 1


def test_a_full_disk_leaves_what_was_there(existing):
    model, before = frozen(decoder()), contents(existing)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=re.escape(f"{os.strerror(errno.EFBIG)}: '{existing}'")):
            octavo.save(model, existing, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(existing) == before
    assert list(existing.parent.iterdir()) == [existing]


def test_a_kill_at_any_step_leaves_a_whole_checkpoint_and_no_broken_one(existing, tmp_path_factory):
    """What a kill would leave is what the disk holds before each change to it."""
    model, before, moments = frozen(decoder()), contents(existing), []

    def recording(function):
        def call(*arguments, **options):
            moments.append({folder.name: contents(folder) for folder in existing.parent.iterdir()})
            return function(*arguments, **options)

        return call

    steps = {
        name: recording(getattr(os, name))
        for name in ("rename", "fsync", "link", "unlink", "chmod")
    }
    with mock.patch.multiple(os, **steps):
        octavo.save(model, existing, overwrite=True)
    after = contents(existing)
    new_files = {path: after[path] for path in after if path.name.startswith(("model", "config"))}
    assert len(moments) > 10
    for moment in moments:
        assert moment.pop("out") in (before, after)
        for files in moment.values():
            looks_complete = any(path.name == "config.json" for path in files)
            assert not looks_complete or files == before or new_files.items() <= files.items()


def test_leftovers_are_cleared_unless_their_save_still_runs(existing):
    dead, running = (
        shutil.copytree(existing, existing.with_name(f".out.partial-{i * 8}")) for i in "ab"
    )
    lock = os.open(running, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    octavo.save(decoder(), existing, overwrite=True)
    os.close(lock)
    assert (dead.exists(), running.exists()) == (False, True)


def test_the_current_folder_and_a_link_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path / "real")
    model = frozen(decoder())
    octavo.save(model, ".")
    octavo.save(octavo.load("."), tmp_path / "link", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert_same_state(octavo.load("."), model)
    assert json.loads((tmp_path / "real/config.json").read_text())["architectures"] == [
        "LlamaForCausalLM"
    ]


def test_old_shards_go_whatever_they_are_called(tmp_path):
    write_checkpoint(decoder(), tmp_path, shards=2)
    (tmp_path / "adapter_model.safetensors").touch()
    octavo.save(decoder(), tmp_path, overwrite=True)
    names = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert names == ["adapter_model.safetensors", "model.safetensors"]


def test_a_private_folder_stays_private(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    octavo.save(decoder(), tmp_path / "out")
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_a_volume_that_is_mounted_inside_is_not_emptied(existing):
    before, link = contents(existing), os.link

    def link_within_a_volume(old, new, **options):
        if old.parent.name == "notes":
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(old, new, **options)

    with mock.patch("os.link", link_within_a_volume), pytest.raises(OSError, match="is mounted"):
        octavo.save(decoder(), existing, overwrite=True)
    assert contents(existing) == before


def test_a_place_that_cannot_be_written_is_named_at_once(existing):
    with pytest.raises(NotADirectoryError, match=r"config\.json'"):
        octavo.save(decoder(), existing / "config.json/a/b")
    for locked in existing, existing.parent:
        with (
            mock.patch("os.access", lambda path, _, locked=locked: path != locked),
            pytest.raises(PermissionError, match=re.escape(f"must be writable: '{locked}'")),
        ):
            octavo.save(decoder(), existing, overwrite=True)


def test_a_process_inside_the_replaced_folder_stays_there(existing, monkeypatch):
    monkeypatch.chdir(existing / "notes")
    octavo.save(decoder(), "..", overwrite=True)
    assert Path("run.txt").read_text() == "{}"
