"""The kinds of task, and the threads and processes that run a user's code."""
