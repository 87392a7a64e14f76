"""Sphinx's settings. Its source is the repository's root, so the same links work on the site and in a checkout."""

import wcl_fast

project, release = "wcl-fast", wcl_fast.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "examples/*.md", "bench/**/*.md", "tests/ptx_runner/*.md"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
