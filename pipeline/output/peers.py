"""What a run that has just taken its claim does about the claims on other shares."""

from batchgen.pipeline.errors import RunAgainLater
from batchgen.pipeline.output.claim import Claim, all_holders
from batchgen.pipeline.output.manifest import Manifest
from batchgen.pipeline.output.parts import Footer, PartEncoder, list_parts, next_part_number, part_name
from batchgen.pipeline.output.store import Store, in_parallel
from batchgen.pipeline.shard import Shard


def meet_peers(store: Store, claim: Claim, own: Shard, overwrite: bool) -> bool:
    """Says whether other tasks of the same array are live. Raises if any run with another count is.

    Each run takes its claim before it looks, so of two that start at once at least one sees the other.
    """
    others = {shard: holder for shard, holder in all_holders(store).items() if shard != own and not holder.released}
    live = {shard for shard, holder in others.items() if holder.is_live()}
    for shard in live:
        if shard.count != own.count:
            how = f"--shard {shard}" if shard.count > 1 else "no --shard"
            raise RunAgainLater(
                f"A run with {how} is working on {store.name}: {others[shard]}. Its rows overlap this run's, so "
                "nothing was done. Use the same number of shards, or wait until those runs have ended."
            )
    lapsed = others.keys() - live
    # A run that is only suspended must commit nothing when it wakes, as its rows may by then be done.
    blocks = not (store.can_cancel_writes or overwrite)

    def shut_out(claim: Claim) -> None:
        store.remove_unfinished(f"part-{claim.share}-")
        if blocks and (holder := claim.predecessor) and not (holder.released or holder.has_died()):
            _take_next_name(store, claim)

    def take_over(shard: Shard) -> None:
        theirs = Claim(store, shard)
        try:
            shut_out(theirs)
        finally:
            theirs.release(seconds=5.0)

    shut_out(claim)
    in_parallel(take_over, lapsed)
    return bool(live)


def _take_next_name(store: Store, claim: Claim) -> None:
    """With an empty part. Until there is a schema, no run can have begun to write one."""
    manifest = Manifest(store)
    if (schema := manifest.schema) is not None:
        name, part = part_name(claim.share, next_part_number(list_parts(store), claim.share)), PartEncoder(schema)
        footer = Footer(part.totals, claim.holder.run, started=0, committed=0, job_id=manifest.job_id)
        store.create(name, part.finish(footer))
