"""The entry point of `python -m tl_cyclic`, for launchers that take a module."""

from tl_cyclic.cli import app

if __name__ == "__main__":
    app(prog_name="tl-cyclic")
