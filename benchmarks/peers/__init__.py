"""One module for each library, with `start(rank, ranks) -> Peer`; each has its own processes."""
