"""Rows in and out: from input files to token ids, and from token ids to committed parts."""
