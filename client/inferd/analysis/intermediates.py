"""What one run showed of the tensors inside a model. intermediates.proto documents each field."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

Fate: TypeAlias = Literal["saved", "not_chosen", "over_limit", "not_a_tensor"]
Kind: TypeAlias = Literal["NaN", "+Inf", "-Inf"]


class Selection(Struct, frozen=True):
    """Which tensors to save."""

    limit: int
    patterns: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    as_float: bool = False


class InnerTensor(Struct, frozen=True, kw_only=True):
    """One output of one node."""

    name: str
    node: str
    op_type: str
    inputs: tuple[str, ...]
    type: str
    shape: tuple[int, ...] = ()
    size: int = 0
    fate: Fate
    offset: int = 0


class NonFinite(Struct, frozen=True):
    """The elements of one kind in one tensor."""

    kind: Kind
    tensor: str
    count: int
    elements: int
    node: str = ""
    op_type: str = ""


class Survey(Struct, frozen=True):
    """Every inner tensor, saved or not, in the order of execution."""

    tensors: tuple[InnerTensor, ...]
    non_finite: tuple[NonFinite, ...]
    """The first NaN, the first +Inf and the first -Inf, so that a mask hides neither other."""
    non_finite_inputs: tuple[NonFinite, ...]

    @property
    def first_nan(self) -> NonFinite | None:
        return next((each for each in self.non_finite if each.kind == "NaN"), None)

    @property
    def first_inf(self) -> NonFinite | None:
        """Of either sign."""
        return next((each for each in self.non_finite if each.kind != "NaN"), None)

    @property
    def left_out(self) -> list[InnerTensor]:
        """The tensors that were chosen, but did not fit the limit."""
        return [tensor for tensor in self.tensors if tensor.fate == "over_limit"]


class Intermediates(Survey, frozen=True):
    """A survey with the tensors that it saved, by name."""

    values: dict[str, Any]
    """Arrays, by name."""
