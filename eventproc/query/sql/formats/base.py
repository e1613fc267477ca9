"""What a format is: it makes a reader and a writer for the columns of a key, or of a value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from eventproc.query.catalog.relations import NO_OPTIONS, ColumnDef, FormatOptions
from eventproc.query.catalog.types import DataType, TypeMismatchError
from eventproc.query.sql.coercion import Coercer, coercer

#: What reading a record can raise.
UNREADABLE = ValueError, ArithmeticError, RecursionError

#: Gives a tuple with each column's value, or None if the bytes spell a null. Raises one of UNREADABLE.
Reader = Callable[[bytes], Any]
#: Gives None for a row that the format can only write as a null.
Writer = Callable[[Sequence[Any]], bytes | None]


class ColumnTypeError(TypeMismatchError):
    def __init__(self, column: str, cause: object) -> None:
        super().__init__(f"column {column}: {cause}")
        self.column = column


@dataclass(frozen=True)
class Layout:
    """The columns of a key or a value, and what else a format needs to know of them."""

    columns: tuple[ColumnDef, ...]
    options: FormatOptions = NO_OPTIONS
    is_key: bool = False
    #: Empty for a key that stays within a query.
    topic: str = ""
    #: For a value: the key's columns, which a producer may repeat in it, and the TIMESTAMP column.
    key_names: tuple[str, ...] = ()
    time_column: str | None = None

    @property
    def types(self) -> list[DataType]:
        return [each.type for each in self.columns]

    @property
    def is_bare(self) -> bool:
        """Whether its one column stands alone, in a format that could also put it in an object."""
        return len(self.columns) == 1 and (self.is_key or self.options.wrapped is False)


class Format(ABC):
    #: The values of WRAP_SINGLE_VALUE that it takes.
    wrappings: ClassVar[tuple[bool, ...]] = (False,)
    #: The reason under which the records that it cannot read are counted.
    unreadable: ClassVar[str]

    def fault(self, kinds: Sequence[DataType]) -> str | None:
        """Say why it cannot hold columns of these types, in words that can follow its name."""
        return None

    @abstractmethod
    def reader(self, layout: Layout) -> Reader: ...

    @abstractmethod
    def writer(self, layout: Layout) -> Writer: ...


def column_coercer(column: ColumnDef, strict: bool = False) -> Coercer:
    coerce = coercer(column.type, strict)

    def named(value: Any) -> Any:
        try:
            return coerce(value)
        except TypeMismatchError as error:
            raise ColumnTypeError(column.name, error) from None

    return named
