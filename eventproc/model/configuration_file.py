"""Reads a broker's TLS and SASL settings from a TOML file, for the command line and for `from_env`."""

import ssl
import tomllib
from pathlib import Path
from typing import Any

from eventproc.model.errors import ConfigurationError

#: These stand in for `ssl_context`, which a file cannot hold.
_TLS = "ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_password"


def read_configuration(name: str, what: str) -> dict[str, Any]:
    """Return the options `configuration` and `proxy_configuration`. Errors call the file `what`."""
    path = Path(name).expanduser()
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"cannot read {what}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"{what} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f'{what} is not TOML: {error}; write each line as name = "value"') from None
    if tls := {option: values.pop(option) for option in _TLS if option in values}:
        values["ssl_context"] = _ssl_context(tls, path.parent)
    if unknown := [option for option in values if option.startswith("ssl") and option != "ssl_context"]:
        raise ConfigurationError(f"{what} has no option {unknown[0]!r}; those for TLS are {', '.join(_TLS)}")
    return {"proxy_configuration": values.pop("proxy_configuration", None), "configuration": values}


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
