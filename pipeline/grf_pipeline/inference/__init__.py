"""From estimates to answers: averages, tests, policies and diagnostics."""

from grf_pipeline.inference.effects import Effects

__all__ = ["Effects"]
