"""File formats and data sets. `files.Source` is the way in."""
