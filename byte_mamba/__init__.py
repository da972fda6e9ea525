"""The nested byte Mamba-2. This folder is the root of a Hub repository."""
