"""The scikit-learn style estimators: a weighting times a moment."""
