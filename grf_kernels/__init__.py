"""Numba kernels: arrays in, arrays out. Nothing here knows of pandas, Dask or data files.

Each line imports only from the lines below it:

    learn/           Fits that are not forests: backfitting, and the policy search
    moments/         Pseudo-outcomes and solvers, for each kind of moment
    alpha/           From grown trees to the weights α, and sums under them
    grow/            The one tree grower
    encode, ranks    Covariates as dense ranks, and those ranks packed
    compiler/        All that imports Numba or LLVM
    arrays, records  The types that the folders and their callers share
"""
