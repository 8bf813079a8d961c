"""Model servers: addresses, wire formats and prices."""
