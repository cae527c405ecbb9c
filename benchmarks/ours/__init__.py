"""Our side of each job. It loads the weights that the peer saved, and compares the outputs."""
