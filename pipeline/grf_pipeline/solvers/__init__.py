"""One local solver for each kind of moment: linear, smooth and order statistic."""
