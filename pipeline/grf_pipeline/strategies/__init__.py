"""Why a comparison is causal. Each strategy is one file, which importing it here registers."""

from grf_pipeline.strategies import censored, instrumented, unconfounded

__all__ = ["censored", "instrumented", "unconfounded"]
