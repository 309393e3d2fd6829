"""Describes kvq's public surface as plain data. Run on a release, it prints that release's pin."""

import dataclasses
import enum
import inspect
import json
import typing
from importlib import metadata
from pathlib import Path

import torch
import typer
from fastapi.testclient import TestClient

import kvq_plugin
import kvq_plugin.runtime.attention.layer  # Defines the ops of the window and of prefill.
import kvq_plugin.training
from kvq_plugin.admin.standalone import profile_app
from kvq_plugin.cli import app

PROFILE = Path(__file__).parents[1] / "released/precise_version_2.safetensors"
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def parameters(function):
    """Each as [name, kind, default], where a required one has no default."""
    return [
        [one.name, one.kind.name]
        + ([] if one.default is one.empty and one.kind not in VARIADIC else [repr(one.default)])
        for one in inspect.signature(function).parameters.values()
    ]


def python_api():
    found = {}
    for module in (kvq_plugin, kvq_plugin.training):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value) if callable(value) else []
            members = vars(value).items() if inspect.isclass(value) else ()
            for member, method in members:
                if inspect.isfunction(method) and not member.startswith("_"):
                    found[f"{path}.{member}"] = parameters(method)
    return found


def op_schemas():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("kvq::")]
    return {name: str(getattr(torch.ops.kvq, name[5:]).default._schema) for name in sorted(names)}


def choices(hint):
    if isinstance(hint, enum.EnumMeta):
        return [member.value for member in hint]
    return [choice for part in typing.get_args(hint) for choice in choices(part)]


def commands():
    def describe(command, flag):
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        return {
            "spellings": [*flag.opts, *flag.secondary_opts],
            "required": flag.required,
            "default": str(getattr(flag.default, "value", flag.default)),
            "choices": choices(hints[flag.name]),
            "variable": flag.envvar,
        }

    root = typer.main.get_command(app)
    return {
        name: {flag.name: describe(command, flag) for flag in command.params}
        for name, command in {"": root, **root.commands}.items()
    }


def http_api():
    client = TestClient(profile_app(PROFILE, None))
    openapi = client.get("/openapi.json").json()
    lines = client.get("/v1/kvq/metrics").text.splitlines()
    return {
        "routes": {path: sorted(methods) for path, methods in openapi["paths"].items()},
        "fields": {
            name: sorted(schema["properties"])
            for name, schema in openapi["components"]["schemas"].items()
            if "ValidationError" not in name
        },
        "metrics": dict(line.split()[2:] for line in lines if line.startswith("# TYPE")),
    }


def result_fields():
    counts = kvq_plugin.WriteStats(heads=1).read()
    layer = kvq_plugin.load_profile(PROFILE).layers[0]
    records = {"read()": counts, "read().key": counts.key, "layers[0]": layer}
    return {name: [one.name for one in dataclasses.fields(it)] for name, it in records.items()}


def entry_points():
    points = metadata.distribution("kvq-plugin").entry_points
    return {f"{point.group}:{point.name}": point.value for point in points}


if __name__ == "__main__":
    parts = (python_api, op_schemas, commands, http_api, result_fields, entry_points)
    print(json.dumps({part.__name__: part() for part in parts}))
