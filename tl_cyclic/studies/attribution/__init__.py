"""The direct and total effects of attention heads and MLPs on a linear readout."""

from .effects import LEADING, RANDOM
from .result import Attribution
from .study import attribute
