"""The one tree grower. Start at grower.py; state.py describes what it reads and writes."""
