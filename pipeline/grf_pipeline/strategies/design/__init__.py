"""What the centred data show of the design: strata, overlap and guards."""
