"""Live tables: tables that grow by puts while they are read.

They lie in `live/` of the cache folder or of the object store, which no eviction looks into.

    open/ID            the table's terms, as JSON. While it is there, so are the parts
    files/ID/NAME      the tokenizer: its copy for decoding, and its own files by their digests
    parts/ID/NUMBER    one put each, numbered from 0. The last may be the mark of the end
    parts/ID/N.log     puts from number N on, whose parts are markers; see `logs`, also for N.open
    sealed/ID-TABLE    the terms and all puts' keys and reports, once the parts have become TABLE

A part is only ever created where none is, so the store itself orders the puts, and no ledger is
needed to find them again.
"""
