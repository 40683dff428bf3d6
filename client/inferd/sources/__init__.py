"""Finding a model's files, on disk or on the Hugging Face hub, with the caller's permissions."""

import io
import mmap
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple, TypeAlias

from inferd import names
from inferd.errors import InvalidArgument, LoadFailed, NotFound
from inferd.forks import late_import, no_fork
from inferd.sources import digests, hub
from inferd.types import File

MAIN_FILE = "model.onnx"

# A model refers to other files only if its bytes hold one of these field values.
_REFERENCES = (b"\x0a\x08location", b"ep_cache_context")
_ORT_MAGIC = b"ORTM"
_LFS_POINTER = b"version https://git-lfs"
_HEAD_SIZE = 64


class _Foreign(NamedTuple):
    """A format of models that is not ONNX."""

    what: str
    suffixes: tuple[str, ...]
    magic: bytes
    """A pattern for its first bytes."""
    advice: str


_EXPORT = (
    "export the model with `optimum-cli export onnx --model FOLDER_OR_REPOSITORY OUT` or "
    "`torch.onnx.export`, and load the .onnx file"
)
_SAVE = (  # Without the bound on transformers, pip 23 searches for many minutes.
    "run `pip install 'sentence-transformers[onnx]' 'transformers<5'`, export it with "
    '`{}(NAME, backend="onnx").save(FOLDER)`, and load that folder'
)
_CONVERT = "convert it with `python -m tf2onnx.convert`, and load the .onnx file"
_FOREIGN = (
    _Foreign("safetensors weights", (".safetensors",), rb'.{4}\0{4}\{\s*"', _EXPORT),
    _Foreign("a Keras model", (".h5", ".keras"), rb"\x89HDF|PK.{28}metadata\.json", _CONVERT),
    _Foreign("a TensorFlow Lite model", (".tflite",), rb".{4}TFL3", _CONVERT),
    _Foreign("a GGUF model", (".gguf",), rb"GGUF", f"find the original weights, {_EXPORT}"),
    _Foreign(
        "a PyTorch checkpoint, or another pickle or zip file",
        (".pt", ".pth", ".ckpt", ".bin"),
        rb"PK\x03\x04|\x80[\x02-\x05]",
        _EXPORT,
    ),
)


class LocalFile(NamedTuple):
    file: File
    content: Path | bytes | Callable[[], BinaryIO]

    def open(self) -> BinaryIO:
        return self.content() if callable(self.content) else _open(self.content)


class Source(NamedTuple):
    description: str
    default_name: str
    files: list[LocalFile]
    """The model's own file first."""
    find: Callable[[str], Path | None] | None = None
    """Gives another file of its folder or repository, if there is one."""
    is_whole: bool = False
    """Whether that folder or repository was named, and not one file in it."""


ModelSource: TypeAlias = str | os.PathLike[str] | bytes | Source
"""A file, a folder, `hf://OWNER/REPO[/FILE]`, an ONNX file's bytes, or what `resolve` found."""


def resolve(source: ModelSource) -> Source:
    """Find and hash a model's files, downloading them if they are on the hub."""
    if isinstance(source, Source):
        return source
    if isinstance(source, bytes):
        return Source("bytes", default_name(source), _collect(source, _no_side_files))
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgument(
            f"a model is a path, hf://OWNER/REPO/FILE or bytes, not {type(source).__name__}"
        )
    text = str(os.fspath(source))
    if text.startswith(hub.SCHEME):
        return _from_hub(text)
    if page := re.match(r"https://huggingface\.co/([\w.-]+/[\w.-]+)", text):
        raise InvalidArgument(f"{text!r} is a web address; write hf://{page[1]}[/FILE]")
    if "://" in text or "\0" in text or not text:
        raise InvalidArgument(f"{text!r} is not a file, a folder or hf://OWNER/REPO/FILE")
    path = _absolute(text)
    if re.fullmatch(r"\w[\w-]*/[\w.-]+(?<!\.onnx)", text) and not os.path.lexists(path.parent):
        raise NotFound(f"there is no file or folder at {path}; on Hugging Face, it is hf://{text}")
    # A lone file's tokenizer is beside it or, as for `onnx/model.onnx`, a level up.
    folders = [path.parent, *([path.parent.parent] if path.parent.name == "onnx" else [])]
    if is_whole := os.path.isdir(path):  # noqa: PTH112
        folders, path = [path], _model_in(path)
        folders.append(path.parent)

    def find(name: str) -> Path | None:
        return next((each / name for each in folders if os.path.isfile(each / name)), None)  # noqa: PTH113

    files = _collect(path, lambda name: _beside(path, name))
    return Source(_readable(str(path)), default_name(text), files, find, is_whole)


def local_file(name: str, path: Path) -> LocalFile:
    digest = _digest(name, path, as_model=False)
    return LocalFile(File(name, digest.sha256, digest.size), path)


def _from_hub(url: str) -> Source:
    _refuse_by_suffix(url)  # Before gigabytes are downloaded.
    if is_whole := not (remote := hub.locate(url)).file:
        remote = remote._replace(file=_choose(url, remote.files()))
    remote = remote.at_commit_of(main := remote.download())
    listing = cache(remote.files)

    def find(name: str) -> Path | None:
        places = (each for each in (name, remote.beside(name).file) if each in listing())
        return next((remote._replace(file=place).download() for place in places), None)

    files = _collect(main, lambda name: remote.beside(name).download())
    return Source(url, default_name(url), files, find, is_whole)


def default_name(source: ModelSource) -> str:
    """The name that a model gets if it is given none, found without reading it."""
    if not isinstance(source, str | os.PathLike):
        return source.default_name if isinstance(source, Source) else "model"
    if (text := os.fspath(source)).startswith(hub.SCHEME):
        remote = hub.locate(text)
        stem, repository = PurePosixPath(remote.file).stem, remote.repository.partition("/")[2]
        name = (
            repository + stem.removeprefix("model")
            if stem.startswith("model") or not stem
            else stem
        )
    else:
        path = _absolute(text)
        name = path.name if os.path.isdir(path) else path.stem  # noqa: PTH112
    return names.model_name_from(name)


def _absolute(text: str) -> Path:
    """Make a path absolute. Unlike pathlib, keep symlinks and accept `~` with an unknown user."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _readable(path: str) -> str:
    """A file's name may be any bytes, but the API takes only UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def _model_in(folder: Path) -> Path:
    found = (*folder.glob("*"), *folder.glob("*/*"))
    return folder / _choose(str(folder), [str(path.relative_to(folder)) for path in found])


def _choose(place: str, files: list[str]) -> str:
    """The model among the files of a folder or a repository."""

    def ending_in(suffix: str) -> list[str]:
        """Those at the top, or else one level down."""
        # Hidden files are not models: macOS puts a `._model.onnx` beside each one that it copies.
        seen = sorted(name for name in files if name.endswith(suffix) and "/." not in f"/{name}")
        return [n for n in seen if "/" not in n] or [n for n in seen if n.count("/") == 1]

    found = ending_in(".onnx") or ending_in(".ort")
    for candidates in (found, [name for name in found if PurePosixPath(name).name == MAIN_FILE]):
        if len(candidates) == 1:
            return candidates[0]
    if found:
        raise InvalidArgument(f"{place} holds several models; name one of {', '.join(found)}")
    if "modules.json" in files:  # Optimum's export would lose its pooling and its length limit.
        raise NotFound(f"there is no .onnx file in {place}; {_SAVE.format('SentenceTransformer')}")
    or_reranker = f". If it is a reranker, {_SAVE.format('CrossEncoder')}"
    for foreign in _FOREIGN:
        if other := [name for suffix in foreign.suffixes for name in ending_in(suffix)]:
            raise NotFound(
                f"there is no .onnx file in {place}, and {PurePosixPath(other[0]).name} looks like "
                f"{foreign.what}; {foreign.advice}{or_reranker * ('tokenizer.json' in files)}"
            )
    raise NotFound(f"there is no .onnx file in {place}")


def _refuse_by_suffix(name: str) -> None:
    for foreign in _FOREIGN:
        if name.endswith(foreign.suffixes) and not name.endswith(".bin"):  # Which may be anything.
            raise LoadFailed(f"{name} is {foreign.what}, not an ONNX model; {foreign.advice}")


def _refuse_by_content(name: str, head: bytes) -> None:
    if not head:
        raise LoadFailed(f"{name} is empty, so it is not an ONNX model")
    for foreign in _FOREIGN:
        if re.match(foreign.magic, head, re.DOTALL):
            raise LoadFailed(f"{name} is {foreign.what}, not an ONNX model; {foreign.advice}")


def _beside(model: Path, name: str) -> Path:
    """A side file lies beside the model as it was named, or else beside the target of its link."""
    near, far = model.parent / name, model.resolve().parent / name
    if not near.exists() and not far.exists():
        raise NotFound(f"{model} keeps data in {name}, but there is no file at {near}")
    return near if near.exists() else far


def _no_side_files(name: str) -> Path:
    raise InvalidArgument(f"the model keeps data in {name}, so give it as a file and not as bytes")


def _collect(main: Path | bytes, find: Callable[[str], Path]) -> list[LocalFile]:
    """Hash a model's own file, and each side file that it refers to."""
    name = _readable(main.name) if isinstance(main, Path) else MAIN_FILE
    digest = _digest(name, main, as_model=True)
    first = LocalFile(File(name, digest.sha256, digest.size), main)
    return [first, *(local_file(each, find(each)) for each in digest.side_files or ())]


def _digest(name: str, content: Path | bytes, *, as_model: bool) -> digests.Digest:
    with _open(content) as file:
        head = file.read(_HEAD_SIZE)
        if head.startswith(_LFS_POINTER):
            raise LoadFailed(
                f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its clone"
            )
        if as_model:
            _refuse_by_content(name, head)

        def compute() -> digests.Digest:
            file.seek(0)
            hashed = late_import("hashlib").file_digest(file, "sha256").hexdigest()
            side_files = _side_files(file, content) if as_model else None
            return digests.Digest(hashed, file.seek(0, os.SEEK_END), side_files)

        if isinstance(content, bytes):
            return compute()
        return digests.cached(file, compute, as_model=as_model)


def _side_files(file: BinaryIO, content: Path | bytes) -> tuple[str, ...]:
    if isinstance(content, bytes):
        locations = _side_files_in(content)
    else:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            locations = _side_files_in(data)
    return tuple(dict.fromkeys(map(names.file_name, locations)))


def _side_files_in(data: bytes | mmap.mmap) -> list[str]:
    if data[4:8] == _ORT_MAGIC:
        return []  # The ORT format holds all its weights.
    if all(data.find(reference) < 0 for reference in _REFERENCES):
        return []  # The usual case, which saves importing onnx and parsing the weights.
    with no_fork:
        from google.protobuf.message import DecodeError
        from onnx import ModelProto

        from inferd.analysis.graph import onnx_models

    try:
        return onnx_models.side_files(ModelProto.FromString(data[:]))
    except DecodeError:
        return []  # The daemon says what is wrong with it, as for any other broken file.


def _open(content: Path | bytes) -> BinaryIO:
    if isinstance(content, bytes):
        return io.BytesIO(content)
    try:
        if content.exists() and not content.is_file():
            raise InvalidArgument(f"{content} is not a regular file")
        return content.open("rb")
    except FileNotFoundError:
        raise NotFound(f"there is no file or folder at {content}") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read {content}: {error.strerror}") from error
