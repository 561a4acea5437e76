"""Splits text into a training and a validation part, and cuts both into batches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from octavo._tools.train.error import TrainingError
from octavo._tools.train.settings import Settings
from octavo._tools.train.text import Text

_WINDOWS_FOR_ONE_HELD_OUT = 10


class Corpus:
    """Text on a device. Its batches are windows of [batch, context + 1] tokens.

    The validation windows lie evenly over the text whatever the seed, and training never sees them.
    """

    def __init__(self, text: Text, settings: Settings, device: torch.device) -> None:
        window = settings.context + 1
        size = len(text.content)
        if size < 2 * window:
            raise TrainingError(
                f"'{text.source}' holds {size:,} bytes of text, but a context of "
                f"{settings.context:,} needs {2 * window:,}; give more text or a smaller --context"
            )
        most = settings.max_validation_tokens // settings.context
        held_out = max(1, min(most, size // window // _WINDOWS_FOR_ONE_HELD_OUT))

        # The text is cut into equal stretches, and each gives up its last window.
        tokens = torch.frombuffer(text.content, dtype=torch.uint8)
        end = size - size % held_out
        stretches = tokens[:end].view(held_out, -1)
        self.training = torch.cat([*stretches[:, :-window], tokens[end:]]).to(device)
        self.validation = stretches[:, -window:].contiguous().to(device)
        self._settings = settings

    @property
    def validation_tokens(self) -> int:
        return len(self.validation) * self._settings.context

    def training_batches(self) -> Iterator[Tensor]:
        """Random windows, the same at each call. The host never waits for the device."""
        settings, device = self._settings, self.training.device
        generator = torch.Generator(device).manual_seed(settings.seed)
        offsets = torch.arange(settings.context + 1, device=device)
        places = len(self.training) - settings.context
        for _ in range(settings.steps):
            starts = torch.randint(places, (settings.batch, 1), generator=generator, device=device)
            yield self.training[starts + offsets].long()

    def validation_batches(self) -> Iterator[Tensor]:
        return (windows.long() for windows in self.validation.split(self._settings.rank_batch))
