"""A fused model under transformers' Trainer, with gradient accumulation and checkpointing."""

import pytest
import torch

import octavo
from decoders import ALL_FUSED, converted, decoder, recorded_fusions
from passes import assert_same_results

STEPS, ACCUMULATED = 6, 2


def train(model, folder, device, checkpoint=None):
    """Returns each step's loss. A checkpoint is saved halfway."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=ACCUMULATED,
        gradient_checkpointing=True,
        learning_rate=1e-2,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    counting = [torch.arange(start, start + 16) for start in range(24)]
    data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    # The gradient of a GPU's fused attention adds in no fixed order.
    model.set_attn_implementation("eager")
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_a_run_resumes_from_its_checkpoint_with_octavo_and_without(device, tmp_path):
    whole = converted(decoder())
    with recorded_fusions() as calls:
        losses = train(whole, tmp_path / "whole", device)
    assert calls == ALL_FUSED * 2 * ACCUMULATED * STEPS
    assert losses[-1] < losses[0]
    checkpoint = str(tmp_path / "whole" / f"checkpoint-{STEPS // 2}")

    resumed = octavo.convert(decoder(), force=True)
    assert train(resumed, tmp_path / "resumed", device, checkpoint) == losses
    assert_same_results(resumed.state_dict(), whole.state_dict())

    plain_losses = train(decoder(), tmp_path / "plain", device, checkpoint)
    assert plain_losses == pytest.approx(losses, rel=0.02)
    assert plain_losses != losses
