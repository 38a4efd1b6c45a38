"""The forest weighting: settings, growth, routing and little-bags variances."""
