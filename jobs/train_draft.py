"""The `train-draft` command. It imports late, so that `--help` answers quickly."""

import click


@click.command("train-draft")
@click.argument("output", metavar="OUT")
@click.option("-o", "draft", metavar="DRAFT", required=True, help="The folder for the head.")
@click.option(
    "--minutes", type=float, default=3.0, show_default=True, envvar="BATCHGEN_MINUTES", help="How long to train."
)
@click.option("--model", envvar="BATCHGEN_MODEL", help="The run's model, if that was a folder.")
@click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", envvar="BATCHGEN_DEVICE", help="Where to train.")
@click.option(
    "--input", "inputs", metavar="INPUT", multiple=True, help="Where the input is now, if it has moved since the run."
)
@click.option(
    "--trust-remote-code", is_flag=True, envvar="BATCHGEN_TRUST_REMOTE_CODE", help="Run the model's own code."
)
def train_draft(
    output: str,
    draft: str,
    minutes: float,
    model: str | None,
    device: str,
    inputs: tuple[str, ...],
    trust_remote_code: bool,
) -> None:
    """Fit a draft head to the results in OUT. It is an EAGLE-3 head, for `run --draft DRAFT`."""
    if not 0 < minutes < float("inf"):
        raise click.BadParameter("it must be a number above 0", param_hint="--minutes")
    from batchgen.jobs.draft_training import train_on_run
    from batchgen.jobs.past_run import PastRun

    train_on_run(PastRun(output, model, inputs, trust_remote_code), draft, 60 * minutes, device, click.echo)
