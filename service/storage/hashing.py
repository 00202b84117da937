"""SHA-256 on a second thread. It costs as much as the write, so the two go on side by side."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

HANDED_BYTES = 2**22


class BackgroundHash:
    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self.thread = thread
        self.digest = hashlib.sha256()
        self.waiting: list[bytes] = []
        self.waiting_bytes = 0
        self.running: Future[None] | None = None

    def update(self, chunk: bytes) -> None:
        self.waiting.append(chunk)
        self.waiting_bytes += len(chunk)
        if self.waiting_bytes >= HANDED_BYTES or len(self.waiting) >= 1000:
            self.running = self.thread.submit(self._hash, self._take_turn())

    def hexdigest(self) -> str:
        self._hash(self._take_turn())
        return self.digest.hexdigest()

    def _take_turn(self) -> list[bytes]:
        if self.running:
            self.running.result()
        chunks, self.waiting, self.waiting_bytes = self.waiting, [], 0
        return chunks

    def _hash(self, chunks: list[bytes]) -> None:
        for chunk in chunks:
            self.digest.update(chunk)
