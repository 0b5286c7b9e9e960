"""What a run that has just taken its claim does about the claims on other shares."""

import pyarrow as pa

from batchgen.pipeline.errors import RunAgainLater
from batchgen.pipeline.output.claim import Claim, Holder, all_holders
from batchgen.pipeline.output.manifest import Manifest
from batchgen.pipeline.output.parts import Footer, PartEncoder, list_parts, next_part_number, part_name
from batchgen.pipeline.output.store import Store, in_parallel
from batchgen.pipeline.shard import Shard


def meet_peers(store: Store, own: Shard, overwrite: bool) -> bool:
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
    if lapsed := others.keys() - live:
        # Any part binds the job to its settings. Before the first, that is worth it only where rows overlap.
        blocks = not overwrite and (any(shard.count != own.count for shard in lapsed) or list_parts(store))
        schema = Manifest(store).schema if blocks else None
        in_parallel(lambda shard: _shut_out(store, shard, others[shard], schema), lapsed)
    return bool(live)


def _shut_out(store: Store, shard: Shard, holder: Holder, schema: pa.Schema | None) -> None:
    """A run that is only suspended must commit nothing when it wakes, as its rows may by then be done."""
    claim = Claim(store, shard)
    try:
        store.remove_unfinished(f"part-{shard.name}-")
        if not holder.has_died() and schema is not None:
            # It may have checked its claim already. An empty part takes the name that it would write next.
            name, part = part_name(shard.name, next_part_number(list_parts(store), shard.name)), PartEncoder(schema)
            store.create(name, part.finish(Footer(part.totals, claim.holder.run, started=0, committed=0)))
    finally:
        claim.release(seconds=5.0)
