"""Why a comparison is causal. Each strategy is one file, which importing it here registers."""

from grf_pipeline.strategies import censored, discontinuity, instrumented, panel, unconfounded

__all__ = ["censored", "discontinuity", "instrumented", "panel", "unconfounded"]
