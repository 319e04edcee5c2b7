"""Steer one of two cycles that share a prompt, and score the answers for both."""

from .result import CrossTalk
from .study import measure_cross_talk
