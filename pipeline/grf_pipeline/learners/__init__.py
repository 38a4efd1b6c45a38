"""Whatever fits a function and predicts out of fold: nuisances, forests and refinements."""
