"""`task.workspace`: a folder of its own for each row, and snapshots of what the row has done in it."""
