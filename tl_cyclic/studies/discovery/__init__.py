"""Test whether a list of words lies on a ring or a line in a model."""

lazy from .result import Discovery
lazy from .study import validate_words, discover
