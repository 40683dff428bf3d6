"""Reading a model repository that is laid out for Triton: NAME/VERSION/model.onnx."""

from pathlib import Path


def folders(repository: Path | None) -> list[Path]:
    """The models' folders. This is here so that listing them does not import the parser."""
    found = sorted(repository.iterdir()) if repository else []
    return [each for each in found if each.is_dir() and not each.name.startswith(".")]
