"""SHOW FUNCTIONS and DESCRIBE FUNCTION."""

from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.sql.functions.signatures import Described, described
from eventproc.query.sql.syntax import Name
from eventproc.server.routes.requests import Json


def find_function(name: Name) -> Described:
    if not (found := described().get(wanted := name.text.upper())):
        hint = suggestion(wanted, described(), "SHOW FUNCTIONS lists them")
        raise TextError(name.at, f"there is no function {wanted}; {hint}")
    return found


def list_functions() -> Json:
    functions = [{"name": it.name, "type": it.kind, "category": it.category} for it in described().values()]
    return {"@type": "function_names", "functions": functions}


def describe_function(function: Described) -> Json:
    forms = [
        {
            "arguments": [
                {"name": it.name, "type": it.type, "description": "", "isVariadic": it.is_variadic}
                for it in parameters
            ],
            "argumentTypes": [it.type for it in parameters],
            "returnType": gives,
            "description": function.description,
        }
        for parameters, gives in function.signatures
    ]
    return {
        "@type": "describe_function",
        "name": function.name,
        "type": function.kind,
        "description": function.description,
        "author": "eventproc",
        "version": "",
        "path": "internal",
        "functions": forms,
    }
