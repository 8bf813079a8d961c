"""What a function or a command gets by naming a `model`."""
