"""The flags that say what a model is run on. Use as `@bundles(inputs=input_sources)`."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from typer import Option

from inferd.analysis.trace import file
from inferd.analysis.trace.file import Trace
from inferd.cli import flags, output
from inferd.errors import InvalidArgument, RunFailed
from inferd.inputs.dimensions import Dimensions
from inferd.inputs.files import calls_in, read_input, read_inputs, read_typed
from inferd.inputs.random import random_inputs
from inferd.types import Model

T = TypeVar("T")
Feed: TypeAlias = dict[str, Any]

_NUMBER = r"[\[ ]*[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)[\] ]*"
_NUMBERS = re.compile(f"{_NUMBER}(?:,{_NUMBER})*", re.IGNORECASE)


class InputSources(Struct, frozen=True):
    """Where a call's inputs come from. They can be read once the model's signature is known."""

    files: dict[str, Path]
    values: dict[str, str]
    """Numbers that were typed in place of a file."""
    file_of_all: Path | None
    request_id: str | None
    random: bool
    seed: int
    sizes: dict[str, int]

    def read(self, model: Model) -> Feed:
        return self._completed(model, self._given(model))

    def read_all(self, model: Model) -> tuple[list[Feed], list[str]]:
        """Each call of a trace or a folder, or else the one; and the inputs that were made up."""
        path = self.file_of_all
        if path and not self.request_id and (path.is_dir() or file.is_trace_file(path)):
            shared = replace(self, file_of_all=None)._given(model)
            if path.is_dir():
                calls = [read_inputs(each, model.inputs) for each in calls_in(path)]
            else:
                calls = file.every_kept_input(Trace.open(path).iter_events(), model.name)
            given = [call | shared for call in calls]
        else:
            given = [self._given(model)]
        needed = [spec.name for spec in model.inputs if spec.required]
        made_up = [name for name in needed if any(name not in call for call in given)]
        if made_up or self.sizes:
            given = [replace(self, random=True)._completed(model, call) for call in given]
        return given, made_up

    def run(self, model: Model, infer: Callable[[Feed], T]) -> tuple[Feed, T]:
        """Call the model, and return the inputs with its answer.

        A model may need a size that it does not declare. So if it fails on random inputs, other
        sizes are tried for the dimensions that the user left open.
        """
        given = self._given(model)
        feed = self._completed(model, given)
        try:
            return feed, infer(feed)
        except RunFailed as error:
            if feed.keys() == given.keys():
                raise
            failure = str(error)
        shapes = {name: each.shape for name, each in given.items() if isinstance(each, np.ndarray)}
        dimensions = Dimensions(model.inputs, self.sizes, shapes)
        for name, size in dimensions.alternatives(failure):
            with suppress(RunFailed):
                other = replace(self, sizes=self.sizes | {name: size})._completed(model, given)
                answer = infer(other)
                output.note(f"The usual sizes failed, so this uses --set {name}={size}")
                return other, answer
        made_up = ", ".join(name for name in feed if name not in given)
        advice = "give real ones with --input NAME=FILE"
        if guesses := dimensions.guesses():
            used = " ".join(f"--set {shlex.quote(f'{n}={size}')}" for n, size in guesses.items())
            advice += f", or other sizes in place of {used}"
        raise RunFailed(f"{failure}. The values of {made_up} were random; {advice}")

    def _given(self, model: Model) -> Feed:
        specs = {spec.name: spec for spec in model.inputs}
        if unknown := [name for name in (*self.files, *self.values) if name not in specs]:
            raise InvalidArgument(
                f"model {model.name!r} has no input {unknown[0]!r}; it takes {_signature(model)}"
            )
        given = self._from_one_file(model)
        given |= {name: read_input(path, specs[name]) for name, path in self.files.items()}
        return given | {name: read_typed(text, specs[name]) for name, text in self.values.items()}

    def _completed(self, model: Model, given: Feed) -> Feed:
        if self.random:
            return random_inputs(model.inputs, sizes=self.sizes, given=given, seed=self.seed)
        if missing := [s.name for s in model.inputs if s.required and s.name not in given]:
            raise InvalidArgument(
                f"input {missing[0]!r} is missing; model {model.name!r} takes {_signature(model)}; "
                "give --input NAME=FILE, --inputs FILE or --random"
            )
        return given

    def _from_one_file(self, model: Model) -> Feed:
        path = self.file_of_all
        if path and file.is_trace_file(path):
            return file.kept_inputs(Trace.open(path).events, model.name, self.request_id)
        if self.request_id:
            raise InvalidArgument("--request picks from a trace; name its file with --inputs")
        return read_inputs(path, model.inputs) if path else {}


def input_sources(
    files: Annotated[
        list[str] | None,
        Option(
            "--input",
            metavar="NAME=FILE",
            help="One input, from a .npy, .npz, .pb, .json or .csv file, or as numbers such as "
            "1,2.5. Repeatable.",
        ),
    ] = None,
    file_of_all: Annotated[
        Path | None,
        Option("--inputs", metavar="FILE", help="Several inputs, from one file or a trace."),
    ] = None,
    request_id: Annotated[
        str | None,
        Option(
            "--request", metavar="ID", help="The request in that trace; by default the slowest."
        ),
    ] = None,
    random: Annotated[
        bool, Option("--random", help="Make up the inputs that no file gives.")
    ] = False,
    seed: Annotated[
        int | None,
        Option(
            metavar="N", min=0, help="The seed of random inputs, by default 0. Implies --random."
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="DIM=N",
            help="The size of a dimension in random inputs; one with no name is INPUT.AXIS. "
            "Implies --random. Repeatable.",
        ),
    ] = None,
) -> InputSources:
    given = flags.pairs("--input NAME=FILE", files, _file_or_numbers)
    return InputSources(
        files={name: each for name, each in given.items() if isinstance(each, Path)},
        values={name: each for name, each in given.items() if isinstance(each, str)},
        file_of_all=file_of_all,
        request_id=request_id,
        random=random or seed is not None or bool(sizes),
        seed=seed or 0,
        sizes=flags.pairs("--set DIM=N", sizes, flags.dimension),
    )


def _file_or_numbers(text: str) -> Path | str:
    if not text:
        raise InvalidArgument("name a file after the '='")
    if _NUMBERS.fullmatch(text) and not os.path.exists(text):  # noqa: PTH110
        return text
    return Path(os.path.expanduser(text))  # noqa: PTH111 - a shell leaves NAME=~/file as it is


def _signature(model: Model) -> str:
    return ", ".join(f"{spec.name}: {spec.describe()}" for spec in model.inputs) or "no inputs"
