"""Models in 8 bits: modules that suit them -> a plan -> calibration -> the rewritten graph."""
