"""`InferenceSession`. Where its model is not shared, it is onnxruntime's own in all but name."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from inferd import errors, sources
from inferd.dropin import daemon, options, recording, values
from inferd.dropin.binding import IOBinding, is_for_shared
from inferd.dropin.recording import Snapshot
from inferd.dropin.runtime import RealSession, Unshareable, ort
from inferd.dropin.shared import SharedModel
from inferd.dropin.values import ModelMetadata, NodeArg
from inferd.forks import no_fork
from inferd.hook.report import Tally
from inferd.names import printable

T = TypeVar("T")

_ONLY_IN_PROCESS = {"_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices"}
"""onnxruntime's other methods read these, and so bring the model into this process."""
_OWN_ATTRIBUTES = _ONLY_IN_PROCESS | {
    *("_model_path", "_model_bytes", "_sess_options", "_sess_options_initial"),
    *("_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta"),
    *("_providers", "_provider_options", "_fallback_providers", "_enable_fallback"),
    *("_profiling_start_time_ns", "_read_config_from_model", "_from_model_package"),
    "_captured_graph_bindings",
    *(f"_InferenceSession__{name}" for name in ("arguments", "shared_model", "tally", "moving")),
}
"""All others are a subclass's or the program's, and are pickled."""
_said: set[str] = set()


class _Arguments(NamedTuple):
    source: str | bytes
    """A path is absolute, since the program may change its folder."""
    options: Snapshot | None
    providers: Any
    provider_options: Any
    keywords: dict[str, Any]

    @property
    def label(self) -> str:
        is_path = isinstance(self.source, str)
        return str(self.source) if is_path else f"a model of {len(self.source):,} bytes"


class InferenceSession(RealSession):  # type: ignore[misc]
    """onnxruntime's `InferenceSession`, whose model runs in the daemon if it faithfully can.

    One that cannot runs in this process, and a line on standard error says why.
    """

    __shared_model: SharedModel | None = None
    __tally = Tally("", "")

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        is_bytes = isinstance(path_or_bytes, bytes)
        self._model_bytes = path_or_bytes if is_bytes else None
        self._model_path = None if is_bytes else os.fspath(path_or_bytes)
        self._enable_fallback = int(kwargs.get("enable_fallback", 1)) == 1
        self._from_model_package, self.__moving = False, threading.RLock()
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else _absolute(path_or_bytes)
        snapshot = recording.snapshot(sess_options)
        self.__arguments = _Arguments(source, snapshot, providers, provider_options, kwargs)
        self.__shared_model = None
        try:
            self.__share()
            return
        except Unshareable as reason:
            why = str(reason)
        self.__open_in_process(why, path_or_bytes, sess_options)

    @property
    def shared_name(self) -> str | None:
        """The model's name in the daemon, or None if it runs in this process."""
        return shared.model.name if (shared := self.__shared_model) else None

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def get_session_options(self) -> Any:
        return self._sess_options

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def end_profiling(self) -> str:
        return "" if self.__shared_model else str(super().end_profiling())

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self.__shared_model else int(super().get_profiling_start_time_ns())

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        given = self.__arguments._replace(providers=providers, provider_options=provider_options)
        self.__arguments = given
        if not self.__shared_model:
            super().set_providers(providers, provider_options)
            return
        try:
            self.__share(self.__shared_model)
        except Unshareable as reason:
            self.__move_in_process(str(reason))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return self.__either(
            lambda shared: _run(shared, run_options, output_names, input_feed),
            lambda: RealSession.run(self, output_names, input_feed, run_options),
        )

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        arguments = output_names, input_dict_ort_values
        return self.__either(
            lambda shared: [*map(values.to_ortvalue, _run_plain(shared, run_options, *arguments))],
            lambda: RealSession.run_with_ort_values(self, *arguments, run_options),
        )

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        def in_daemon(shared: SharedModel) -> None:
            if not (is_for_shared(iobinding) and iobinding.session is self):
                raise ValueError("IOBinding must be used with the session that created it.")
            iobinding.run_shared(partial(_run_plain, shared, run_options))

        def in_process() -> None:
            if is_for_shared(iobinding):
                iobinding.move_in_process()
            RealSession.run_with_iobinding(self, iobinding, run_options)

        self.__either(in_daemon, in_process)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def run() -> None:
            try:
                outputs, error = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            callback(outputs, user_data, error)

        if shared := self.__shared_model:
            values.check_required(shared.inputs, feed := dict(input_feed))
            threading.Thread(target=run, daemon=True).start()
        else:
            super().run_async(output_names, input_feed, callback, user_data, run_options)

    def __getattr__(self, name: str) -> Any:
        if name in _ONLY_IN_PROCESS and self.__shared_model and ort:
            self.__move_in_process("the program uses a part of onnxruntime that needs it there")
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        arguments, shared = self.__arguments, self.__shared_model
        if arguments.options is None:
            raise pickle.PicklingError("this session's options were not recorded")
        if shared and isinstance(arguments.source, str) and not shared.is_at(arguments.source):
            if len(shared.files) > 1:
                raise pickle.PicklingError(f"{arguments.source} has changed since it was opened")
            with shared.copied() as path:
                arguments = arguments._replace(source=Path(path).read_bytes())
        kept = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return kept | {"_InferenceSession__arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source, snapshot, providers, provider_options, keywords = state[
            "_InferenceSession__arguments"
        ]
        given = snapshot.restore() if ort else None
        InferenceSession.__init__(self, source, given, providers, provider_options, **keywords)
        self.__dict__.update(state)

    def __share(self, before: SharedModel | None = None) -> None:
        source, snapshot, providers, provider_options, keywords = self.__arguments
        wanted = options.from_session_options(snapshot, keywords)
        try:
            choice = options.choose_provider(wanted, providers, provider_options, daemon.devices)
            if isinstance(source, str) and not (before or Path(source).is_file()):
                raise Unshareable(f"there is no file at {source}")
            found = before.source if before else sources.resolve(source)
            shared = SharedModel.of(found, choice.options, is_bytes=isinstance(source, bytes))
        except (errors.Error, OSError) as error:
            raise Unshareable(str(error)) from None
        values.check_types(model := shared.model)
        self._inputs_meta = [NodeArg(each) for each in model.inputs if not each.has_default]
        self._overridable_initializers = [NodeArg(e) for e in model.inputs if e.has_default]
        self._outputs_meta = [NodeArg(each) for each in model.outputs]
        self._model_meta = ModelMetadata.of(model)
        self._providers, self._provider_options = list(choice.providers), choice.providers
        self._sess_options = snapshot.restore() if ort and snapshot else None
        self.__tally = Tally(self.__arguments.label, f"{model.name} on {model.device}")
        self.__shared_model = shared
        if model.version > 1 and not model.programs:
            _say(f"{self.__arguments.label} runs as {model.source}, which an operator chose")

    def __either(self, shared: Callable[[SharedModel], T], in_process: Callable[[], T]) -> T:
        start = time.perf_counter()
        try:
            if model := self.__shared_model:
                try:
                    return shared(model)
                except Unshareable as reason:
                    why = str(reason)
                self.__move_in_process(why)
            return in_process()
        finally:
            self.__tally.add(time.perf_counter() - start)

    def __move_in_process(self, why: str) -> None:
        with no_fork, self.__moving, ExitStack() as stack:
            if shared := self.__shared_model:
                source, path = self.__arguments.source, self._model_path
                if isinstance(source, str) and not shared.is_at(source):
                    source = stack.enter_context(shared.copied())
                self.__open_in_process(why, source, self._sess_options)
                self._model_path, self.__shared_model = path, None

    def __open_in_process(self, why: str, source: Any, sess_options: Any) -> None:
        given = self.__arguments
        if not ort:
            raise errors.FailedPrecondition(
                f"{given.label} cannot be shared: {why}. To run it in this process, "
                "install onnxruntime"
            )
        providers = given.providers, given.provider_options
        RealSession.__init__(self, source, sess_options, *providers, **given.keywords)
        self.__tally = Tally(given.label, "in process", why)
        _say(f"{given.label} runs in process: {why}")


def _say(text: str) -> None:
    if text not in _said:
        _said.add(text)
        if sys.stderr:
            sys.stderr.write(printable(f"inferd: {text}") + "\n")


def _absolute(path: Any) -> str:
    """External data lies beside the file's name, so only the folder's links are followed."""
    folder, name = os.path.split(os.fsdecode(path))
    return str(Path(os.path.realpath(folder), name))


def _run(
    shared: SharedModel, run_options: Any, names: Sequence[str] | None, feed: Mapping[str, Any]
) -> list[Any]:
    if run_options is not None:
        _check_run_options(shared, run_options)
    if isinstance(names, str) and names:
        raise TypeError(f"the output names are a list, not the string {names!r}")
    wanted = list(names) if names else [each.name for each in shared.model.outputs]
    return shared.run(wanted, values.from_feed(shared.inputs, feed), run_options)


def _run_plain(
    shared: SharedModel, run_options: Any, names: Sequence[str] | None, feed: Mapping[str, Any]
) -> list[Any]:
    for spec in shared.model.outputs:
        if (not names or spec.name in names) and not values.is_plain(spec):
            raise Unshareable(f"its output {spec.name!r}, of {spec.type}, is wanted as an OrtValue")
    return _run(shared, run_options, names, feed)


def _check_run_options(shared: SharedModel, run_options: Any) -> None:
    if not (ort and isinstance(run_options, ort.RunOptions)):
        raise TypeError(f"run_options is a RunOptions, not {type(run_options).__name__}")
    if getattr(run_options, "enable_profiling", False):
        raise Unshareable("a run asks for a profile")
    if (calls := recording.calls_on(run_options)) is None:
        if any(each.has_default for each in shared.model.inputs):  # An adapter could replace those.
            raise Unshareable("its RunOptions were made before inferd could record them")
    elif any(call.method != "add_run_config_entry" for call in calls):
        raise Unshareable("a run is given an adapter")
