"""A cascade: a cheap guess stands for the model's answer wherever an audit allows it."""
