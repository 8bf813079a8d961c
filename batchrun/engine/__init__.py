"""The scheduler, and one item's life."""
