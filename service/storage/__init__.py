"""Where bytes live: the object store, and the ledger of who holds what in it."""
