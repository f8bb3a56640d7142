"""Loss scaling for float16, whose smallest number is 6e-8: the reasoning term's gradients lie below that.

A step whose gradient overflows is taken again at half the scale, so no batch is lost and the schedule holds.
"""

import torch

FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 100  # steps. Each doubling may cost one repeated step


class LossScale:
    """The factor on the loss: 1 unless the run is in float16. All ranks see the same overflows, so theirs agree."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_on = dtype == torch.float16
        self.value = FIRST_SCALE if self.is_on else 1.0

    def halve(self) -> bool:
        """Halves the scale after an overflow. Returns False if it is already 1: the overflow then has another cause."""
        if self.value <= 1:
            return False
        self.value /= 2
        return True

    def after_step(self, step: int) -> None:
        """Doubles the scale at fixed step numbers. It needs no counter, so a checkpoint stores only the value."""
        if self.is_on and step % _GROWTH_INTERVAL == 0:
            self.value = min(2 * self.value, _LARGEST_SCALE)
