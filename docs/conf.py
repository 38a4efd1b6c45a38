"""Sphinx's settings for `make docs`. The build and its pages use nothing from the network."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging

project = "grf-pipeline"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 3  # the anchors that a repository's Markdown viewer makes
smartquotes = False  # they would turn the -- of an option into a dash

default_role = "literal"  # docstrings mark code with single backticks
autodoc_default_options = {
    "members": True,
    # scikit-learn's own docstrings refer to pages of its site, so inheritance stops there.
    "inherited-members": "BaseEstimator, RegressorMixin, _MetadataRequester, BaseException",
}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # the docstrings give the types, in words
napoleon_google_docstring = False
napoleon_use_ivar = True  # or an attribute that a class's docstring lists is described twice
napoleon_use_rtype = False
napoleon_preprocess_types = True  # or the word "optional" is taken for a link to `Moment.optional`
toc_object_entries_show_parents = "hide"

html_title = project
html_theme = "alabaster"
html_theme_options = {
    "font_family": "system-ui, sans-serif",
    "font_size": "16px",
    "page_width": "1200px",
    "sidebar_width": "260px",
    "body_max_width": "none",
    "show_powered_by": False,
}
html_show_copyright = html_show_sourcelink = html_copy_source = False


def refuse_latex(app: Sphinx, page: nodes.document) -> None:
    """A page with LaTeX would load MathJax from another site."""
    for formula in page.findall(lambda node: isinstance(node, nodes.math | nodes.math_block)):
        logging.getLogger(__name__).warning("Write formulas in Unicode.", location=formula)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", refuse_latex)
