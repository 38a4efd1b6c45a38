"""From grown trees to the forest weights α, and sums under those weights."""
