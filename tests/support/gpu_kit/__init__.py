"""Testing and measuring on a GPU machine that has no network. See docs/gpu-testing.md.

The commands need only the standard library, since they make the environment for the rest.
"""

from pathlib import Path

ROOT = Path(__file__).parents[3]
