"""Chooses a new stream's or table's formats: from its properties, or else from what its query reads."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from eventproc.query.catalog.relations import NO_OPTIONS, FormatName, FormatOptions, Relation
from eventproc.query.catalog.types import DataType, TypeMismatchError
from eventproc.query.sql.formats.codecs import FORMATS, key_format_for
from eventproc.query.sql.formats.delimited import NO_DELIMITERS
from eventproc.query.sql.formats.registered.framed import FRAMED

_NAMES = "FORMAT", "VALUE_FORMAT", "KEY_FORMAT"
_DELIMITERS = "VALUE_DELIMITER", "KEY_DELIMITER"
#: Each follows KEY_ or VALUE_. It has its field of FormatOptions, and the formats that take it.
_OF_SCHEMAS = {
    "SCHEMA_ID": ("schema_id", tuple(FRAMED)),
    "SCHEMA_FULL_NAME": ("full_name", tuple(FRAMED)),
    "PROTOBUF_NULLABLE_REPRESENTATION": ("nullable", ("PROTOBUF",)),
}
_OLD_FULL_NAME = "VALUE_AVRO_SCHEMA_FULL_NAME"
_SCHEMAS = *(f"{part}_{each}" for part in ("KEY", "VALUE") for each in _OF_SCHEMAS), _OLD_FULL_NAME
FORMAT_PROPERTIES = *_NAMES, *_DELIMITERS, "WRAP_SINGLE_VALUE", *_SCHEMAS
_FULL_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


def format_property(name: str, value: Any) -> Any:
    """Check the literal of one of FORMAT_PROPERTIES, and return what it means. Raises TypeMismatchError."""
    if name == "WRAP_SINGLE_VALUE":
        if str(value).lower() not in ("true", "false"):
            raise TypeMismatchError(f"{name} is true or false")
        return str(value).lower() == "true"
    if name.endswith("_SCHEMA_ID"):
        if not re.fullmatch("[0-9]{1,10}", str(value)) or not 0 < int(value) < 1 << 31:
            raise TypeMismatchError(f"{name} is the number of a schema in the registry")
        return int(value)
    if type(value) is not str:
        raise TypeMismatchError(f"{name} is a string: write it between single quotes")
    if name.endswith("_FULL_NAME"):
        if not _FULL_NAME.fullmatch(value := value.strip()):
            raise TypeMismatchError(f"{name} is a name with its namespace, such as 'shop.Order'")
        return value
    if name.endswith("_REPRESENTATION"):
        if value.upper() not in ("OPTIONAL", "WRAPPER"):
            raise TypeMismatchError(f"{name} is 'OPTIONAL' or 'WRAPPER'")
        return value.upper()
    if name in _DELIMITERS:
        delimiter = {"TAB": "\t", "SPACE": " "}.get(value.upper())
        if not delimiter and (len(value) != 1 or value.isspace() or value in NO_DELIMITERS):
            raise TypeMismatchError(f"{name} is 'TAB', 'SPACE', or one character other than a double quote")
        return delimiter or value
    known = [each for each in FORMATS if each != "NONE" or name == "KEY_FORMAT"]
    if value.upper() not in known:
        raise TypeMismatchError(f"the {name} {value.upper():.40} is not supported; use {' or '.join(known)}")
    return value.upper()


def with_formats(relation: Relation, given: dict[str, Any], source: Relation | None) -> Relation:
    """`relation` has the key format to use if none is given, and `source` is its query's first input."""
    for name in {"KEY_FORMAT", "VALUE_FORMAT"} & given.keys() if "FORMAT" in given else ():
        if given[name] != given["FORMAT"]:
            raise TypeMismatchError(f"FORMAT sets the {name} too; write KEY_FORMAT and VALUE_FORMAT instead")
    keys, values = ([each.type for each in part] for part in (relation.keys, relation.values))
    usual: FormatName = source.value_format if source else "JSON"
    value_format = given.get("VALUE_FORMAT") or given.get("FORMAT") or usual
    key_format = (
        given.get("KEY_FORMAT") or given.get("FORMAT") or _usual_key_format(relation, value_format, source)
    )
    _check_holds("KEY", key_format, keys)
    _check_holds("VALUE", value_format, values)
    if _OLD_FULL_NAME in given:
        if value_format != "AVRO" or "VALUE_SCHEMA_FULL_NAME" in given:
            raise TypeMismatchError(
                f"{_OLD_FULL_NAME} is AVRO's older name for VALUE_SCHEMA_FULL_NAME; use that alone"
            )
        given = given | {"VALUE_SCHEMA_FULL_NAME": given[_OLD_FULL_NAME]}
    if key_format == "AVRO" and "KEY_SCHEMA_ID" not in given:
        given = {"KEY_SCHEMA_FULL_NAME": _key_record(relation.name)} | given
    key_options = _options("KEY", key_format, given, source.key_options if source else NO_OPTIONS)
    value_options = _options("VALUE", value_format, given, source.value_options if source else NO_OPTIONS)
    if (wrapped := given.get("WRAP_SINGLE_VALUE")) is not None:
        if len(values) != 1:
            raise TypeMismatchError("WRAP_SINGLE_VALUE is for a value of one column; leave it out")
        if wrapped not in FORMATS[value_format].wrappings:
            raise TypeMismatchError(
                f"WRAP_SINGLE_VALUE cannot be {str(wrapped).lower()} with {value_format}; leave it out"
            )
        value_options = replace(value_options, wrapped=wrapped)
    return replace(
        relation,
        key_format=key_format,
        key_options=key_options,
        value_format=value_format,
        value_options=value_options,
    )


def format_properties(relation: Relation) -> dict[str, str]:
    """The properties that its formats' names leave open, each as a WITH clause would give it."""
    found = {}
    for part, name, options in (
        ("KEY", relation.key_format, relation.key_options),
        ("VALUE", relation.value_format, relation.value_options),
    ):
        if name == "DELIMITED":
            spelled = {"\t": "TAB", " ": "SPACE", "'": "''"}.get(options.delimiter, options.delimiter)
            found[f"{part}_DELIMITER"] = f"'{spelled}'"
        for suffix, (field, _) in _OF_SCHEMAS.items():
            if (value := getattr(options, field)) is not None:
                found[f"{part}_{suffix}"] = repr(value)
    if (wrapped := relation.value_options.wrapped) is not None:
        found["WRAP_SINGLE_VALUE"] = str(wrapped).lower()
    return found


def _usual_key_format(relation: Relation, value_format: FormatName, source: Relation | None) -> FormatName:
    usual = relation.key_format
    if source and source.key_format in FRAMED:  # the query has it as JSON
        return key_format_for([each.type for each in relation.keys], source.key_format)
    if usual == "NONE" and relation.keys:
        usual = "KAFKA"
    if source and value_format in ("KAFKA", "DELIMITED") and source.key_format == value_format:
        return value_format  # its readers would not expect JSON
    return key_format_for([each.type for each in relation.keys], usual)


def _check_holds(part: str, name: str, kinds: Sequence[DataType]) -> None:
    if fault := FORMATS[name].fault(kinds):
        raise TypeMismatchError(f"the {part}_FORMAT {name} {fault}; use JSON, with {part}_FORMAT = 'JSON'")


def _options(part: str, name: str, given: dict[str, Any], inherited: FormatOptions) -> FormatOptions:
    fields = {"nullable": inherited.nullable} if name == "PROTOBUF" else {}
    for suffix, (field, formats) in _OF_SCHEMAS.items():
        if f"{part}_{suffix}" in given:
            if name not in formats:
                raise TypeMismatchError(
                    f"{part}_{suffix} is for the {part}_FORMAT {' or '.join(formats)}, and this is {name}"
                )
            fields[field] = given[f"{part}_{suffix}"]
    if name == "DELIMITED":
        return FormatOptions(delimiter=given.get(f"{part}_DELIMITER", inherited.delimiter))
    if f"{part}_DELIMITER" in given:
        raise TypeMismatchError(f"{part}_DELIMITER is for the {part}_FORMAT DELIMITED, and this is {name}")
    return replace(NO_OPTIONS, **fields)


def _key_record(relation: str) -> str:
    """The name that ksqlDB gives the record of a key."""
    name = "".join(each.capitalize() for each in re.split("[_-]", relation))
    return f"io.confluent.ksql.avro_schemas.{'_' * name[:1].isdigit()}{name}Key"
