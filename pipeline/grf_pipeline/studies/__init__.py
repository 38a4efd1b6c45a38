"""Monte Carlo studies: designs × a grid × methods × replications, against known truth."""
