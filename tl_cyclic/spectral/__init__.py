"""Spectral analysis of activations: period sweeps, power spectra and helix fits."""

from .detection import MAX_VALUES
from .helix import Helix, helix
from .power import power_spectrum, build_unit_table
from .power_terms import Terms
from .significance import MIN_ERROR_REDUCTION, DetectionConfig
from .spectrum import Spectrum
from .sweep import DEFAULT_PERIODS, check_detection_limits, get_harmonic_periods, sweep
