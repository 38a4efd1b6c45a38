"""The tables of a fit, and the files of a run."""
