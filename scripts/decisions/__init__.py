"""Training, calibration and evaluation of MIMIR."""
