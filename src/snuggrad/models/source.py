"""What the formats of a stored model have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from snuggrad.core.dtypes import DType
from snuggrad.models.quantize import Quantized
from snuggrad.models.tokenizer import Tokenizer
from snuggrad.models.weights import Weight

if TYPE_CHECKING:
    from snuggrad.models.families import Config


@dataclass(frozen=True)
class Layout:
    """The parameters of a model in which nothing is packed."""

    shapes: Mapping[str, tuple[int, ...]]
    prefix: str  # of names, which some files have and some do not
    table: str  # the name of the tokens' embedding


class Source(Protocol):
    @property
    def values(self) -> Mapping[str, Any]:
        """Those of a config.json."""

    @property
    def config(self) -> Config: ...

    @property
    def dtype(self) -> DType | None:
        """The default, if it is known before the weights are."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def stop_tokens(self) -> tuple[int, ...]: ...

    @property
    def is_local(self) -> bool:
        """Whether the weights need no download."""

    def kinds(self, layout: Layout) -> Mapping[str, str]:
        """The type of each parameter that is stored quantised. It reads no weight."""

    def weights(self, layout: Layout) -> dict[str, Weight]:
        """Downloads them, and checks them against the layout."""

    def fill(self, matrix: Quantized, weight: Any) -> None:
        """From one of `weights` that is stored in the matrix's kind."""
