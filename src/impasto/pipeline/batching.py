"""What the server and the command line need of a pipeline beyond the documented API."""

from collections.abc import Sequence

from impasto.engines.profile import MAX_BATCH
from impasto.pipeline.events import OnEvent, PassReport
from impasto.pipeline.loras import LoraSearch
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.prepare import PreparedRequest, prepare_request
from impasto.pipeline.request import Request


class BatchPipeline(Pipeline):
    """A pipeline that checks requests ahead, and runs several of them as one job."""

    def prepare(self, request: Request) -> PreparedRequest:
        """Check a request against the present checkpoint, and open the files that it names."""
        with self._using():
            return prepare_request(request, self._checkpoint, self._files)

    def check_loras(self, prompts: Sequence[str], given: object) -> None:
        """Raise for any LoRA that these prompts cannot use, so that a list of prompts does not stop half way."""
        with self._using():
            LoraSearch(self._checkpoint, self._files).check(prompts, given)

    def run_batch(
        self, requests: Sequence[tuple[PreparedRequest, OnEvent]], batch_size: int | None = None
    ) -> list[PassReport]:
        """Run requests that have one `key` as one job, in batches of `batch_size`; by default, all in one.

        Each gets its own pictures, previews and notes, and all of them the job's notes and progress.
        """
        if any(request.key != requests[0][0].key for request, _ in requests):
            raise ValueError("Only requests with one key can run together")
        with self._using():
            return self._run(requests, batch_size or MAX_BATCH)
