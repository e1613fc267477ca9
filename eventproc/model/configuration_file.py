"""Reads a broker's TLS and SASL settings from a TOML file, for the command line and for `from_env`."""

import ssl
from pathlib import Path
from typing import Any

from eventproc.model.errors import ConfigurationError

#: These stand in for `ssl_context`, which a file cannot hold.
_TLS = "ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_password"
_REGISTRY = "username", "password", "token", "headers", "timeout"


def read_configuration(name: str, what: str) -> dict[str, Any]:
    """Return the options `configuration` and `proxy_configuration`. Errors call the file `what`."""
    values = _read(name, what)
    if values.pop("registry", None) is not None and not values:
        return {"proxy_configuration": None, "configuration": None}
    _add_ssl_context(values, name, what)
    return {"proxy_configuration": values.pop("proxy_configuration", None), "configuration": values}


def read_registry_options(name: str, what: str) -> dict[str, Any]:
    """The options in the file's [registry] table."""
    values = _read(name, what).get("registry", {})
    if not isinstance(values, dict) or values.keys() - {*_REGISTRY, *_TLS}:
        raise ConfigurationError(f"[registry] in {what} is a table that takes {', '.join(_REGISTRY + _TLS)}")
    _add_ssl_context(values, name, what)
    return values


def _read(name: str, what: str) -> dict[str, Any]:
    import tomllib  # here, to keep `import eventproc` fast

    try:
        return tomllib.loads(Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"cannot read {what}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{what} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f'{what} is not TOML: {error}; write each line as name = "value"') from None


def _add_ssl_context(values: dict[str, Any], name: str, what: str) -> None:
    if tls := {option: values.pop(option) for option in _TLS if option in values}:
        values["ssl_context"] = _ssl_context(tls, Path(name).expanduser().parent)
    if unknown := [option for option in values if option.startswith("ssl") and option != "ssl_context"]:
        raise ConfigurationError(f"{what} has no option {unknown[0]!r}; those for TLS are {', '.join(_TLS)}")


def _ssl_context(tls: dict[str, Any], folder: Path) -> ssl.SSLContext:
    if not all(isinstance(value, str) for value in tls.values()):
        raise ConfigurationError(f"the configuration's {', '.join(tls)} must be in quotes")
    authority, certificate, key = (
        folder / Path(tls[option]).expanduser() if option in tls else None for option in _TLS[:3]
    )
    if not certificate and tls.keys() - {"ssl_cafile"}:
        raise ConfigurationError("the configuration's ssl_keyfile and ssl_password need an ssl_certfile")
    loading = f"ssl_cafile {authority}"
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            loading = f"ssl_certfile {certificate} with its key"
            # With no password at all, OpenSSL would ask the terminal for one.
            context.load_cert_chain(certificate, key, tls.get("ssl_password", ""))
    except OSError as error:
        raise ConfigurationError(f"cannot load {loading}: {error.strerror}") from None
    return context
