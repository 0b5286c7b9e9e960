"""The options of the commands that run a model, and where each one's value came from."""

import difflib
import json
import os
import re
import tomllib
from typing import Any

import click
from click.core import ParameterSource

from batchgen.jobs.options import DEFAULT_MODEL, Options, applies
from batchgen.pipeline.shard import Shard


class _Text(click.ParamType):
    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value or value != value.encode(errors="replace").decode():
            self.fail("it must be valid Unicode, and not empty", param, ctx)
        return value

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # a stop string may hold spaces


class _Columns(_Text):
    name = "col,..."


class _TextOrFile(_Text):
    name = "text|@file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.startswith("@"):
            value = self._read(value[1:], param, ctx).removesuffix("\n")  # editors end a file with one
        return super().convert(value, param, ctx)

    def _read(self, path: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
                return file.read()
        except OSError as error:
            self.fail(f"cannot read {path}: {error.strerror}", param, ctx)
        except ValueError:
            self.fail(f"{path} is not text in UTF-8", param, ctx)


class _Schema(_TextOrFile):
    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        is_inline = value.lstrip().startswith("{")
        text = _Text.convert(self, value if is_inline else self._read(value.removeprefix("@"), param, ctx), param, ctx)
        try:
            json.loads(text)
        except (ValueError, RecursionError) as error:
            self.fail(f"{'it' if is_inline else value} is not valid JSON: {error}", param, ctx)
        return text


class _Labels(_Text):
    name = "a,b,c"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        text = super().convert(value, param, ctx)
        if not re.match(r'\s*\[\s*"', text):
            return tuple(label.strip() for label in text.split(","))
        return text  # a JSON list, which is checked as a row's own would be


class _Size(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", str(value), re.IGNORECASE)
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a size such as 512MB or 4GB", param, ctx)
        return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


class _Duration(click.ParamType):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text, number = str(value), r"\d+(?:\.\d+)?"
        if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text) or re.fullmatch(
            rf"(?=.)(?:({number})d)?(?:({number})h)?(?:({number})m)?(?:({number})s?)?", text
        ):
            return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
        self.fail(f"{value!r} is not a time such as 90, 45m, 1h30m or 03:50:00", param, ctx)


class _Shard(click.ParamType):
    name = "i/n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Shard:
        try:
            return Shard.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class _Gpus(click.ParamType):
    name = "n|all"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if not re.fullmatch(r"all|[1-9]\d{0,3}", value):
            self.fail(f"{value!r} is not `all` or a count from 1. Choose GPUs with CUDA_VISIBLE_DEVICES", param, ctx)
        return value if value == "all" else int(value)


class _RayAddress(click.ParamType):
    name = "address"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", value):
            self.fail(f"{value!r} is not `auto` or the HOST:PORT of a cluster's head", param, ctx)
        return value


def _option(*names: str, **settings: Any) -> click.Option:
    variable = f"BATCHGEN_{names[-1].lstrip('-').replace('-', '_').upper()}"
    return click.Option(names, envvar=variable, **settings)


def _read_config(context: click.Context, _: click.Parameter, path: str | None) -> str | None:
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            table = tomllib.load(file)
    except (OSError, ValueError) as error:
        raise click.UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from None
    known = {option.name: option for option in (*model_options(), *run_options(), *context.command.params)}
    known = {name: option for name, option in known.items() if isinstance(option, click.Option) and name != "config"}
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name, list(map(str, known)), n=1)
            raise click.UsageError(
                f"{path}: `{key}` is not an option." + "".join(f" Did you mean `{c}`?" for c in close)
            )
        if (name, type(value)) in (("choices", list), ("json_schema", dict)):
            value = json.dumps(value, default=str)
        values = value if isinstance(value, list) and known[name].multiple else [value]
        if any(isinstance(item, list | dict) for item in values):
            raise click.UsageError(f"{path}: `{key}` takes plain values, as on the command line.")
        # As text, a value passes the same checks as on the command line, where 1.5 is no whole number.
        defaults[name] = list(map(str, values)) if known[name].multiple else str(value)
    context.default_map = defaults
    return path


def model_options(task: str | None = None) -> list[click.Parameter]:
    """Those that a task's command shares with `bench`, which has them all."""
    count = click.IntRange(min=1)
    options: list[click.Parameter] = [
        _option("--config", metavar="FILE", is_eager=True, callback=_read_config, help="A TOML file of these options."),
        _option("--model", type=_Text(), help=f"A Hugging Face name or a folder.  [default: {DEFAULT_MODEL}]"),
        _option("--revision", type=_Text(), help="The model's branch, tag or commit on the Hub."),
        _option("--prompt-column", type=_Text(), metavar="COL", help="The column that holds the prompts."),
        _option("--continuation-column", type=_Text(), metavar="COL", help="What to score.  [default: continuation]"),
        _option("--template", type=_TextOrFile(), help="Make each prompt with Jinja over the row's columns."),
        _option("--system", type=_TextOrFile(), help="A system message, also Jinja, for rows that have none."),
        _option("--thinking", type=click.Choice(["on", "off"]), help="For a model that can think before it answers."),
        _option("--settings-from", type=_Columns(), multiple=True, help="Columns that hold a row's own settings."),
        _option("--raw", is_flag=True, help="Send `prompt` as it is, without the chat template."),
        _option(
            "--on-too-long",
            type=click.Choice(["error", "truncate"]),
            help="For a prompt over the context: an error row (the default), or cut out its middle.",
        ),
        _option("--max-tokens", type=int, help="The longest output.  [default: the model's, or 4096]"),
        _option("--min-tokens", type=int, help="Allow no end token before this many others."),
        _option("--temperature", type=float, help="0 is greedy.  [default: the model's, or 0]"),
        _option("--top-p", type=float, help="Sample from the likeliest tokens that make up this share."),
        _option("--top-k", type=int, help="Sample from this many likeliest tokens."),
        _option("--min-p", type=float, help="Drop tokens under this share of the likeliest one's probability."),
        _option("-n", type=int, help="Samples for each row.  [default: 1]"),
        _option("--seed", type=int, help="Mixed with each row's key.  [default: 0]"),
        _option("--stop", type=_Text(), multiple=True, help="End an output before this text. May be repeated."),
        _option("--repetition-penalty", type=float, help="Above 1, it discourages the prompt's and output's tokens."),
        _option("--frequency-penalty", type=float, help="Taken off a token's logit for each time it was output."),
        _option("--presence-penalty", type=float, help="Taken off a token's logit once it was output."),
        _option("--logprobs", type=int, metavar="K", help="Write each token's log-probability, and the K likeliest."),
        _option("--json-schema", type=_Schema(), help="Answer in JSON of this schema, also typed in `parsed`."),
        _option("--regex", type=_Text(), help="Answer with text that matches this as a whole."),
        _option("--choices", type=_Labels(), help="Answer with one of these labels, and give each one's probability."),
        _option("--keep", type=_Columns(), multiple=True, help="Input columns to copy to the results."),
        _option("--token-ids", is_flag=True, help="Also write the output's token ids."),
        _option("--limit", type=count, metavar="ROWS", help="Do only the input's first rows."),
        _option("--sort-memory", type=_Size(), help="Sort prompts on disk beyond this much.  [default: 1GB]"),
        _option("--device", type=_Text(), metavar="auto|cpu|cuda[:N]", help="Where the model runs."),
        _option("--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), help="The precision."),
        _option("--quantize", type=click.Choice(["fp8"]), help="Multiply in 8 bits: faster, and less exact."),
        _option("--kv-dtype", type=click.Choice(["fp8"]), help="Keep the KV memory in 8 bits: more room, less exact."),
        _option(
            "--max-context", type=click.IntRange(min=2), help="Prompt and output together.  [default: the model's]"
        ),
        _option("--kv-tokens", type=count, help="The size of the KV memory.  [default: what is free]"),
        _option("--speculate", type=click.Choice(["auto", "off"]), help="Draft tokens where it pays."),
        _option("--draft", type=_Text(), metavar="MODEL", help="An EAGLE head for the model: a Hub name or a folder."),
        _option("--gpus", type=_Gpus(), help="Spread the rows over this many GPUs, each with the whole model."),
        _option("--tensor-parallel", type=count, metavar="N", help="Split each copy of the model over N GPUs."),
        _option("--random-weights", is_flag=True, help="Load no weights, for timing a model's shape."),
        _option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model."),
    ]
    return [option for option in options if task is None or applies(str(option.name), task)]


def run_options() -> list[click.Parameter]:
    return [
        _option("-o", "--output", type=_Text(), metavar="OUT", help="A folder or URL.  [default: <input's stem>.out]"),
        _option("--dry-run", is_flag=True, help="Show a prompt, token counts and failing rows. Needs no weights."),
        _option("--overwrite", is_flag=True, help="Remove the results in OUT and start again."),
        _option("--retry-errors", is_flag=True, help="Do the error rows again."),
        _option("--commit-every", type=_Duration(), help="Time between commits.  [default: 10 s, growing to 2 min]"),
        _option("--shard", type=_Shard(), help="Do share I of N, from 0, beside other tasks with the same OUT."),
        _option("--max-runtime", type=_Duration(), help="Commit and exit with 75 after this long, such as 3h50m."),
        _option("--ray", type=_RayAddress(), help="Run the engines on this Ray cluster, where this host is a node."),
        _option("--quiet", is_flag=True, help="Print only warnings and errors."),
    ]


def to_options(context: click.Context, values: dict[str, Any]) -> Options:
    config = values.pop("config")
    origins = {
        ParameterSource.COMMANDLINE: lambda name: "command line",
        ParameterSource.ENVIRONMENT: lambda name: f"BATCHGEN_{name.upper()}",
        ParameterSource.DEFAULT_MAP: lambda name: config,
    }
    inputs = values.pop("inputs")
    given = {
        name: origins[source](name) for name in values if (source := context.get_parameter_source(name)) in origins
    }
    for name in values.keys() & {"keep", "settings_from"}:
        columns = (column.strip() for text in values[name] for column in text.split(","))
        values[name] = tuple(dict.fromkeys(filter(None, columns)))
    return Options(inputs, **{name: values[name] for name in given}, origins=given)
