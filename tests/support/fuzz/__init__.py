"""Feeding our parsers with atheris. Each must give a result, or an error meant for users."""
