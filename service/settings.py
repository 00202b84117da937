"""The operator's choices. Each is read from QATFORGE_<NAME>; docs/deployment.md lists them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, PositiveFloat, PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from qatforge.errors import InputError

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="QATFORGE_", env_ignore_empty=True, frozen=True)

    home: Folder = Path("~/.local/share/qatforge")
    database_url: str | None = Field(None, repr=False)
    storage_url: str | None = Field(None, repr=False)
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    hub_tenants: str = "default"

    max_upload_bytes: ByteSize = ByteSize(200 * 10**9)
    max_stored_bytes: ByteSize = ByteSize(2 * 10**12)
    max_json_bytes: ByteSize = ByteSize(2 * 10**6)
    max_json_values: PositiveInt = 20_000
    max_json_depth: PositiveInt = 32
    max_unfinished_jobs: PositiveInt = 1000
    max_open_uploads: PositiveInt = 32
    max_open_streams: PositiveInt = 1000
    requests_per_second: PositiveFloat = 500
    request_burst: PositiveInt = 5000

    job_memory_bytes: ByteSize | None = None
    job_seconds: PositiveFloat = 7 * 24 * 3600
    max_attempts: PositiveInt = 5
    min_free_bytes: ByteSize = ByteSize(100 * 10**6)
    worker_timeout_seconds: PositiveFloat = 30
    stop_seconds: PositiveFloat = 60
    abandoned_seconds: PositiveFloat = 24 * 3600

    def public_cache(self, tenant: str) -> Path | None:
        """Where a tenant's hub models are kept, unless it may read the hub as the operator does."""
        trusted = {name.strip() for name in self.hub_tenants.split(",")}
        return None if trusted & {tenant, "*"} else self.home / "public-models"


def read_settings(home: Path | None = None) -> Settings:
    try:
        return Settings() if home is None else Settings(home=home)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"QATFORGE_{str(first['loc'][0]).upper()}: {first['msg']}.") from None
