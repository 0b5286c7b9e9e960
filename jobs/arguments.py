"""The options of the commands that run a model, and where each one's value came from."""

import difflib
import json
import tomllib
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from batchgen.jobs import argument_types as kinds
from batchgen.jobs.options import DEFAULT_MODEL, Options, applies


class _Option(click.Option):
    def __init__(self, heading: str, *names: str, **settings: Any) -> None:
        super().__init__(names, envvar=f"BATCHGEN_{names[-1].lstrip('-').replace('-', '_').upper()}", **settings)
        self.heading = heading


_HEADINGS = "Options", "Prompts", "Sampling", "Constraints", "Output", "Job", "Engine"
_main, _prompt, _sampling, _constraint, _output, _job, _engine = (partial(_Option, name) for name in _HEADINGS)


class ModelCommand(click.Command):
    """Its help lists the options under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        for heading in _HEADINGS:
            under = [each for each in options if getattr(each, "heading", _HEADINGS[0]) == heading]
            if records := [record for option in under if (record := option.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(records)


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
        _main("--config", metavar="FILE", is_eager=True, callback=_read_config, help="A TOML file of these options."),
        _main("--model", type=kinds.Text(), help=f"A Hugging Face name or a folder.  [default: {DEFAULT_MODEL}]"),
        _main("--revision", type=kinds.Text(), help="The model's branch, tag or commit on the Hub."),
        _prompt("--prompt-column", type=kinds.Text(), metavar="COL", help="The column that holds the prompts."),
        _prompt(
            "--continuation-column", type=kinds.Text(), metavar="COL", help="What to score.  [default: continuation]"
        ),
        _prompt("--template", type=kinds.TextOrFile(), help="Make each prompt with Jinja over the row's columns."),
        _prompt("--system", type=kinds.TextOrFile(), help="A system message, also Jinja, for rows that have none."),
        _prompt("--thinking", type=click.Choice(["on", "off"]), help="For a model that can think before it answers."),
        _prompt("--settings-from", type=kinds.Columns(), multiple=True, help="Columns that hold a row's own settings."),
        _prompt("--raw", is_flag=True, help="Send `prompt` as it is, without the chat template."),
        _prompt(
            "--on-too-long",
            type=click.Choice(["error", "truncate"]),
            help="For a prompt over the context: an error row (the default), or cut out its middle.",
        ),
        _sampling("--max-tokens", type=int, help="The longest output.  [default: the model's, or 4096]"),
        _sampling("--min-tokens", type=int, help="Allow no end token before this many others."),
        _sampling("--temperature", type=float, help="0 is greedy.  [default: the model's, or 0]"),
        _sampling("--top-p", type=float, help="Sample from the likeliest tokens that make up this share."),
        _sampling("--top-k", type=int, help="Sample from this many likeliest tokens."),
        _sampling("--min-p", type=float, help="Drop tokens under this share of the likeliest one's probability."),
        _sampling("-n", type=int, help="Samples for each row.  [default: 1]"),
        _sampling("--seed", type=int, help="Mixed with each row's key.  [default: 0]"),
        _sampling("--stop", type=kinds.Text(), multiple=True, help="End an output before this text. May be repeated."),
        _sampling("--repetition-penalty", type=float, help="Above 1, it discourages the prompt's and output's tokens."),
        _sampling("--frequency-penalty", type=float, help="Taken off a token's logit for each time it was output."),
        _sampling("--presence-penalty", type=float, help="Taken off a token's logit once it was output."),
        _sampling("--logprobs", type=int, metavar="K", help="Write each token's log-probability, and the K likeliest."),
        _constraint(
            "--json-schema", type=kinds.Schema(), help="Answer in JSON of this schema, also typed in `parsed`."
        ),
        _constraint("--regex", type=kinds.Text(), help="Answer with text that matches this as a whole."),
        _constraint(
            "--choices", type=kinds.Labels(), help="Answer with one of these labels, and give each one's probability."
        ),
        _output("--keep", type=kinds.Columns(), multiple=True, help="Input columns to copy to the results."),
        _output("--token-ids", is_flag=True, help="Also write the output's token ids."),
        _job("--limit", type=count, metavar="ROWS", help="Do only the input's first rows."),
        _job("--sort-memory", type=kinds.Size(), help="Sort prompts on disk beyond this much.  [default: 1GB]"),
        _engine("--device", type=kinds.Text(), metavar="auto|cpu|cuda[:N]", help="Where the model runs."),
        _engine("--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), help="The precision."),
        _engine("--quantize", type=click.Choice(["fp8"]), help="Multiply in 8 bits: faster, and less exact."),
        _engine("--kv-dtype", type=click.Choice(["fp8"]), help="Keep the KV memory in 8 bits: more room, less exact."),
        _engine(
            "--max-context", type=click.IntRange(min=2), help="Prompt and output together.  [default: the model's]"
        ),
        _engine("--kv-tokens", type=count, help="The size of the KV memory.  [default: what is free]"),
        _engine("--speculate", type=click.Choice(["auto", "off"]), help="Draft tokens where it pays."),
        _engine(
            "--draft", type=kinds.Text(), metavar="MODEL", help="An EAGLE head for the model: a Hub name or a folder."
        ),
        _job("--gpus", type=kinds.Gpus(), help="Spread the rows over this many GPUs, each with the whole model."),
        _engine("--tensor-parallel", type=count, metavar="N", help="Split each copy of the model over N GPUs."),
        _engine("--random-weights", is_flag=True, help="Load no weights, for timing a model's shape."),
        _main("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model."),
    ]
    return [option for option in options if task is None or applies(str(option.name), task)]


def run_options() -> list[click.Parameter]:
    return [
        _main(
            "-o", "--output", type=kinds.Text(), metavar="OUT", help="A folder or URL.  [default: <input's stem>.out]"
        ),
        _job("--dry-run", is_flag=True, help="Show a prompt, token counts and failing rows. Needs no weights."),
        _output("--overwrite", is_flag=True, help="Remove the results in OUT and start again."),
        _output("--retry-errors", is_flag=True, help="Do the error rows again."),
        _output(
            "--commit-every", type=kinds.Duration(), help="Time between commits.  [default: 10 s, growing to 2 min]"
        ),
        _job(
            "--shard", type=kinds.ShardNumber(), help="Do share I of N, from 0, beside other tasks with the same OUT."
        ),
        _job("--max-runtime", type=kinds.Duration(), help="Commit and exit with 75 after this long, such as 3h50m."),
        _job("--ray", type=kinds.RayAddress(), help="Run the engines on this Ray cluster, where this host is a node."),
        _job("--quiet", is_flag=True, help="Print only warnings and errors."),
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
