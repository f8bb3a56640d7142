"""Loss scaling for float16, whose smallest number is 6e-8: the reasoning term's gradients lie below that.

A step whose gradient overflows is taken again at half the scale, so no batch is lost and the schedule holds.
"""

import torch

FIRST_SCALE = 2.0**16
_LARGEST_SCALE = 2.0**24
_GROWTH_INTERVAL = 100  # steps. Each doubling may cost one repeated step


class LossScale:
    """All ranks see the same overflows, and so hold the same value. In other precisions it is always 1."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_on = dtype == torch.float16
        self.value = FIRST_SCALE if self.is_on else 1.0

    def halve(self) -> bool:
        """Returns False if it is already 1, so that the scale is not what overflows."""
        if self.value <= 1:
            return False
        self.value /= 2
        return True

    def after_step(self, step: int) -> None:
        """Grows by the step's number, so that the value is all that a checkpoint needs."""
        if self.is_on and step % _GROWTH_INTERVAL == 0:
            self.value = min(2 * self.value, _LARGEST_SCALE)
