"""The `tl-cyclic` command line, and the parts that every study's command shares."""

lazy from .main import app

__all__ = ["app"]
