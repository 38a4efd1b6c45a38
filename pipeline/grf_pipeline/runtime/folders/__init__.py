"""Output folders that appear whole or not at all, and replace only our own files."""
