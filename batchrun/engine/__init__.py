"""A run: the scheduler, and one row's steps, attempts and actions."""
