"""Answers set against labels: figures, mistakes, and the statistics of calibration."""
