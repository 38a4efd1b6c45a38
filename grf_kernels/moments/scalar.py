"""Closed-form relabelings for the commonest linear moments: means and a single effect.

Sums are taken about the node's first row, which keeps them exact enough for one pass.
"""

from grf_kernels.arrays import Indices
from grf_kernels.jit import kernel
from grf_kernels.records import Labels

SINGULAR = 1e-10  # a squared correlation or a relative variance below this is zero
ROUNDING = 1e-22  # so is a relative sum of squared residuals below this


@kernel
def relabel_mean(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ = Yᵢ − Ȳ, for each column of the values."""
    energy = scale = 0.0
    for column in range(len(labels.pseudo)):
        origin, pseudo = labels.values[rows[0], column], labels.pseudo[column]
        weight = total = 0.0
        for row in rows:
            weight += labels.weights[row]
            total += labels.weights[row] * (labels.values[row, column] - origin)
        mean = origin + total / weight
        for row in rows:
            residual = labels.weights[row] * (labels.values[row, column] - mean)
            pseudo[row] = residual
            energy += residual * residual
        scale += (weight * mean) ** 2 / len(rows)
    return energy if energy > ROUNDING * scale else 0.0


@kernel
def relabel_effect(labels: Labels, rows: Indices, score: object) -> float:
    """ρᵢ = zᵢ(yᵢ − τwᵢ) with τ = Σszy / Σszw, all centred in the node.

    The values are (Y, W, Z), or (Y, W) where the treatment is its own instrument.
    """
    values, last = labels.values, labels.values.shape[1] - 1
    y0, w0, z0 = values[rows[0], 0], values[rows[0], 1], values[rows[0], last]
    weight = sy = sw = sz = szy = szw = szz = sww = 0.0
    for row in rows:
        s, y, w, z = labels.weights[row], values[row, 0], values[row, 1], values[row, last]
        y, w, z = y - y0, w - w0, z - z0
        weight, sy, sw, sz = weight + s, sy + s * y, sw + s * w, sz + s * z
        szy, szw, szz, sww = szy + s * z * y, szw + s * z * w, szz + s * z * z, sww + s * w * w
    covariance = szw - sz * sw / weight
    if not covariance * covariance > SINGULAR * SINGULAR * szz * sww:
        return 0.0
    effect = (szy - sz * sy / weight) / covariance
    y0, w0, z0 = y0 + sy / weight, w0 + sw / weight, z0 + sz / weight
    pseudo, energy, scale = labels.pseudo[0], 0.0, 0.0
    for row in rows:
        z = labels.weights[row] * (values[row, last] - z0)
        residual = z * (values[row, 0] - y0 - effect * (values[row, 1] - w0))
        pseudo[row] = residual
        energy += residual * residual
        scale += (z * values[row, 0]) ** 2
    return energy if energy > ROUNDING * scale else 0.0
