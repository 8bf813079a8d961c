"""What a task is made of, so that a change to it is seen. Start at `parts.py`."""
