"""Connections to a user's database, for the source that reads one and the sink that writes to one."""
