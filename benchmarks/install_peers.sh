#!/usr/bin/env bash
# Install the peers under benchmarks/.peers. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")"
micromamba create -y -p "$PWD/.peers/r" -c conda-forge r-grf=2.6.1 r-data.table
python3 -m venv .peers/python
.peers/python/bin/pip install csdid doubleml econml lightgbm pyarrow quantile-forest rdrobust stochtree ydf
