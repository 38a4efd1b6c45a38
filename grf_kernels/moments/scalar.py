"""Closed-form relabelings for the commonest linear moments: means and a single effect.

Sums are taken about the node's first row, which keeps them exact enough for one pass.
"""

from grf_kernels.arrays import WIDTH, Indices
from grf_kernels.compiler import lanes
from grf_kernels.compiler.callbacks import RELABEL
from grf_kernels.compiler.jit import callback
from grf_kernels.compiler.views import line, part
from grf_kernels.records import Labels

SINGULAR = 1e-10  # a squared correlation or a relative variance below this is zero
ROUNDING = 1e-22  # so is a relative sum of squared residuals below this


@callback(RELABEL)
def relabel_mean(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ = Yᵢ − Ȳ, for each column of the values."""
    weights, energy, scale = part(labels.weights, rows[0], len(rows)), lanes.doubles(0), 0.0
    for column in range(len(labels.pseudo)):
        values = line(labels.values, column, rows[0], len(rows))
        pseudo = line(labels.pseudo, column, rows[0], len(rows))
        origin, masses, sums = values[0], lanes.doubles(0), lanes.doubles(0)
        for start in range(0, len(rows), WIDTH):
            s = lanes.load(weights, start)
            masses, sums = masses + s, sums + s * (lanes.read(values, start) - origin)
        weight = lanes.total(masses)
        mean = origin + lanes.total(sums) / weight
        for start in range(0, len(rows), WIDTH):
            residual = lanes.load(weights, start) * (lanes.read(values, start) - mean)
            lanes.store(pseudo, start, residual)
            energy = energy + residual * residual
        scale += (weight * mean) ** 2 / len(rows)
    return lanes.total(energy) if lanes.total(energy) > ROUNDING * scale else 0.0


@callback(RELABEL)
def relabel_effect(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ = zᵢ(yᵢ − τwᵢ) with τ = Σszy / Σszw, all centred in the node.

    The values are (Y, W, Z), or (Y, W) where the treatment is its own instrument.
    """
    first, size = rows[0], len(rows)
    weights, pseudo = part(labels.weights, first, size), line(labels.pseudo, 0, first, size)
    ys, ws = line(labels.values, 0, first, size), line(labels.values, 1, first, size)
    zs = line(labels.values, len(labels.values) - 1, first, size)
    y0, w0, z0 = ys[0], ws[0], zs[0]
    mass = sy = sw = sz = szy = szw = szz = sww = energy = scale = lanes.doubles(0)
    for start in range(0, size, WIDTH):
        s, y = lanes.load(weights, start), lanes.read(ys, start) - y0
        w, z = lanes.read(ws, start) - w0, lanes.read(zs, start) - z0
        mass, sy, sw, sz = mass + s, sy + s * y, sw + s * w, sz + s * z
        szy, szw, szz, sww = szy + s * z * y, szw + s * z * w, szz + s * z * z, sww + s * w * w
    weight, total = lanes.total(mass), lanes.total(sz)
    y_shift, w_shift = lanes.total(sy) / weight, lanes.total(sw) / weight
    covariance = lanes.total(szw) - total * w_shift
    if not covariance * covariance > SINGULAR * SINGULAR * lanes.total(szz) * lanes.total(sww):
        return 0.0
    effect = (lanes.total(szy) - total * y_shift) / covariance
    y0, w0, z0 = y0 + y_shift, w0 + w_shift, z0 + total / weight
    for start in range(0, size, WIDTH):
        y, z = lanes.read(ys, start), lanes.load(weights, start) * (lanes.read(zs, start) - z0)
        residual = z * (y - y0 - effect * (lanes.read(ws, start) - w0))
        lanes.store(pseudo, start, residual)
        energy, scale = energy + residual * residual, scale + (z * y) * (z * y)
    return lanes.total(energy) if lanes.total(energy) > ROUNDING * lanes.total(scale) else 0.0
