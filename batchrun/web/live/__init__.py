"""`batchrun view`: a live page over the checkpoints. It reads them, and starts commands to change them."""
