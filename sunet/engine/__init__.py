"""Training and evaluation runs: start-up checks, solver, trainer, processes."""
