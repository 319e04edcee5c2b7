"""MkDocs hooks that generate the API reference and a notebook for each tutorial."""

from inspect import getmembers, isclass
from pathlib import Path
from typing import Any

import griffe
import jupytext
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import tl_cyclic as tc
from tl_cyclic import errors
from tl_cyclic.results import Result
from tl_cyclic.storage.schemas import TYPE_REGISTRY

PACKAGES = [tc, tc.tasks, tc.studies, tc.edits, tc.lens, tc.probes, tc.report, tc.storage]


class Examples(griffe.Extension):
    """An extension that renames "Example:", since Griffe renders only "Examples:" as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def build_reference() -> str:
    """Return the Markdown page that documents each public class and function once."""
    sections = {
        f"`{package.__name__}`": [getattr(package, name) for name in package.__all__]
        for package in PACKAGES
    }
    saved_types = [TYPE_REGISTRY[name].load_class() for name in sorted(TYPE_REGISTRY)]
    sections["Results"] = [cls for cls in saved_types if issubclass(cls, Result)]
    sections["Exceptions and warnings"] = [cls for _, cls in getmembers(errors, isclass)]
    lines = ["# API in full"]
    documented_paths = set()
    for title, members in sections.items():
        lines.append(f"## {title}")
        for member in members:
            if not hasattr(member, "__qualname__"):
                continue
            path = f"{member.__module__}.{member.__name__}"
            if path not in documented_paths:
                lines.append(f"::: {path}\n    options: {{heading_level: 3}}")
                documented_paths.add(path)
    return "\n\n".join(lines)


def on_files(files: Files, config: Any) -> Files:
    """Add the generated files to the site."""
    files.append(File.generated(config, "reference.md", content=build_reference()))
    for path in Path(config.docs_dir).glob("tutorials/*.md"):
        notebook = jupytext.writes(jupytext.read(path), "ipynb")
        files.append(File.generated(config, f"tutorials/{path.stem}.ipynb", content=notebook))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Add a download link below the title of each tutorial."""
    if "jupyter" not in page.meta:
        return markdown
    link = f"\n\n[Download this notebook]({page.file.name}.ipynb)\n"
    return markdown.replace("\n", link, 1)
