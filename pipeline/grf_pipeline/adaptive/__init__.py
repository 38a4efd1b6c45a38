"""Refinements of the paper's forest: those that the data choose, and those that users ask for."""
