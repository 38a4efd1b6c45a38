"""The analyses, files and report of a run."""
