"""The time of activities that run side by side, for the cost models."""

import math


def overlapped(*times: float, sharpness: int) -> float:
    """The longest, or more if others come near it and hold it up; less so the greater `sharpness` is."""
    return math.pow(sum(time**sharpness for time in times), 1 / sharpness)
