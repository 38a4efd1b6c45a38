"""A specification, the model that fitting it gives, that model's answers and its format."""
