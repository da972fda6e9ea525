"""Serves models and indexes over HTTP and over MCP. It holds no knowledge of a model's insides."""
