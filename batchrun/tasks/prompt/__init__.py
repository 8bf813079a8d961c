"""A prompt for a model, and the replies that are stored for it."""
