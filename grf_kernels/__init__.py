"""Numba kernels: arrays in, arrays out. Nothing here knows of pandas, Dask or data files."""
