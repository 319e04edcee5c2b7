"""Study a variable that has a value at many tokens of running text."""

lazy from .config import TextConfig
lazy from .result import TextStudy
lazy from .streaming import accumulate_sums, score_ridge
lazy from .study import text_study
