"""What a fitted model does for new rows: export, explain, allocate, evaluate and watch."""
