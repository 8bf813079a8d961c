"""What is news about a run, and telling those whom `notify` names. Start with watch.py."""
