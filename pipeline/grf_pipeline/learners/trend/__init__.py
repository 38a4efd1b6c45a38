"""The trend: a Bayesian sum of small trees and smooth curves, fitted out of fold."""
