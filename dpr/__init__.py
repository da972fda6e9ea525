"""DPR, a dense retriever. This folder is the root of a Hub repository."""
