"""From a block of records to rows: those that lack a result, each with its prompt as token ids."""
