site_name: tl_cyclic
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site.py]
validation: {anchors: warn, omitted_files: warn}
theme:
  name: readthedocs
extra_css: [site.css]
markdown_extensions: [admonition, toc: {permalink: true}, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site.py:Examples]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Findings: findings.md
  - Tutorials:
      - tutorials/add-the-hooks.md
      - tutorials/your-own-circle.md
      - tutorials/grokking.md
  - Guides:
      - tasks.md
      - hooks.md
      - running.md
      - probes.md
      - spectra.md
      - text.md
      - curves.md
      - fourier.md
      - orders.md
      - walk.md
      - audit.md
      - cycles.md
      - mechanism.md
      - pairs.md
      - toys.md
  - Reference:
      - commands.md
      - API at a glance: api.md
      - API in full: reference.md
      - formats.md
      - glossary.md
      - limits.md
      - benchmarks.md
      - architecture.md
