"""The keys of rotary position embedding, and the frequencies that follow from them."""

from math import tau
from typing import Literal

import numpy as np

from nntcli.config.values import Count, Positive
from nntcli.layers.context import InitLayerContext
from nntcli.layers.layer import Layer
from nntcli.ops.axes import Float64Table

SCALING_KEYS = {
    "none": (),
    "linear": ("rotary_factor",),
    "llama3": (
        "rotary_factor",
        "rotary_low_frequency_factor",
        "rotary_high_frequency_factor",
        "rotary_original_length",
    ),
}
"""The keys that each `rotary_scaling` reads."""


class RotatingLayer(Layer):
    """A layer that may turn its queries and keys by angles that grow with their positions."""

    rotary_base: Positive | None = None
    """Turns on rotary position embedding, with this base, such as 10000."""
    rotary_scaling: Literal["none", "linear", "llama3"] = "none"
    """How the rotary angles are slowed down for long sequences."""
    rotary_factor: Positive = 1.0
    """What `rotary_scaling` divides the angles by."""
    rotary_low_frequency_factor: Positive = 1.0
    """`llama3` divides the angles that make fewer turns than this."""
    rotary_high_frequency_factor: Positive = 4.0
    """`llama3` keeps the angles that make more turns than this."""
    rotary_original_length: Count = 8192
    """The number of positions over which `llama3` counts the turns."""

    def check_rotation(self, init: InitLayerContext, width: int) -> None:
        """`width` is that of one head's query."""
        scaling, declared = self.rotary_scaling, self.declared()
        for key in SCALING_KEYS["llama3"]:
            if key not in SCALING_KEYS[scaling] and getattr(self, key) != declared[key].default:
                cause = f"'{key}' has no effect when 'rotary_scaling' is {scaling}"
                raise init.error(key, cause, "Remove it, or change 'rotary_scaling'.")
        if scaling != "none" and not self.rotary_base:
            cause = "'rotary_scaling' needs 'rotary_base'"
            raise init.error("rotary_scaling", cause, "Add it, for example 10000.")
        if self.rotary_low_frequency_factor >= self.rotary_high_frequency_factor:
            cause = "'rotary_low_frequency_factor' must be below 'rotary_high_frequency_factor'"
            raise init.error("rotary_low_frequency_factor", cause)
        if self.rotary_base and width % 2:
            cause = f"rotation turns pairs of values, but a head's key is {width} wide"
            raise init.error("rotary_base", cause, "Set an even 'projected_key_dim'.")

    def frequencies(self, width: int) -> Float64Table:
        """For each pair of a head's columns, the angle from one position to the next.

        Pretrained models round each step below to float32. A long position multiplies any
        difference by thousands, so we round where they do.
        """
        assert self.rotary_base
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        plain = 1 / (self.rotary_base ** exponents.astype(np.float64)).astype(np.float32)
        if self.rotary_scaling != "llama3":
            return Float64Table((plain / self.rotary_factor).tolist())
        low, high = self.rotary_low_frequency_factor, self.rotary_high_frequency_factor
        turns = self.rotary_original_length / (tau / plain)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return Float64Table(((1 - kept) * plain / self.rotary_factor + kept * plain).tolist())
