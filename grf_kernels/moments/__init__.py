"""Pseudo-outcomes and solvers, one file for each kind of moment."""
