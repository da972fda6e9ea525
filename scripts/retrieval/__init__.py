"""Training, indexing, search and evaluation of DPR."""
