"""Quiet-STaR (Zelikman et al. 2024): a model that samples a hidden thought before each token.

The rest of paddlegen knows it only through `SearchPlugin`, and through the `QuietStarMixin` of the model classes.
"""

PLUGIN_KEYWORDS: tuple[str, ...] = ("thoughts",)  # of `generate`
