"""Scores: PQ from arrays, Detectron2 evaluators over it, and reports."""
