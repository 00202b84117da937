"""The state that API processes and workers share: a database with its queue, and a store."""

from qatforge.errors import InputError
from qatforge.service.database import OUTAGES, Database
from qatforge.service.queue import Queue
from qatforge.service.settings import Settings
from qatforge.service.storage.ledger import Ledger
from qatforge.service.storage.stores import STORE_ERRORS, open_store


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        try:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.store = open_store(settings)
        except OSError as error:
            raise InputError(
                f"Cannot use {error.filename}: {error.strerror}. Choose another --home."
            ) from None
        self.database = Database(settings)
        self.queue = Queue(self.database)
        self.ledger = Ledger(settings, self.database, self.store)

    def prepare(self) -> None:
        """Migrate the database and try the store, so that a wrong URL shows at the start."""
        try:
            self.database.migrate()
            self.queue.migrate()
        except (*OUTAGES, OSError) as error:
            cause = str(getattr(error, "orig", error)).splitlines()[0]
            raise InputError(f"Cannot open the database at {self.database.url}: {cause}") from None
        try:
            self.store.check()
        except STORE_ERRORS as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot use the store of QATFORGE_STORAGE_URL: {cause}") from None
