"""A node of a cluster, and the server in front of all of them."""
