"""What all strategies make their averages of: contrasts, populations and intervals."""
