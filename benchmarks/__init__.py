"""Our speed beside the peers: `make bench`. docs/speed.md has the method and the figures."""
