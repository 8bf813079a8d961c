"""What happens after a failure, and how fast calls go. No I/O here: time is passed in."""
