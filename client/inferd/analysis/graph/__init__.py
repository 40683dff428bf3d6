"""A model's graph: its structure, its costs and its drawing."""
