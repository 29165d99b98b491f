"""What the server and the command line need of a pipeline beyond the documented API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.engines.profile import MAX_BATCH
from impasto.errors import ModelError, RequestError
from impasto.pipeline.events import OnEvent, PassReport
from impasto.pipeline.loras import LoraSearch
from impasto.pipeline.model import Model
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.prepare import PreparedRequest, prepare_prompts, prepare_request
from impasto.pipeline.request import Request


class BatchPipeline(Pipeline):
    """A pipeline that checks requests ahead, and runs several of them as one job."""

    @property
    def model(self) -> Model:
        return self._setup.model

    def prepare(self, request: Request) -> PreparedRequest:
        """Check a request against the present checkpoint, and open the files that it names."""
        with self._using():
            return prepare_request(request, self._checkpoint, self._files)

    def check_prompts(self, prompts: Mapping[str, str], request: Request) -> list[str]:
        """Raise for any prompt that would stop its job, so that a list does not stop half way. Keys are for errors.

        Returns the prompts that hold more than a comment.
        """
        with self._using():
            checkpoint, kept, applied = self._checkpoint, [], set[LoraUse]()
            shared, search = prepare_request(request, checkpoint, self._files), LoraSearch(checkpoint, self._files)
            for place, prompt in prompts.items():
                try:
                    settings = replace(shared.settings, request=replace(shared.settings.request, prompt=prompt))
                    prepared = prepare_prompts(settings, checkpoint, self._files, search)
                    apply_loras(checkpoint, [use for use in prepared.loras if use not in applied])
                except (RequestError, ModelError) as error:
                    raise type(error)(f"{place}: {error}") from error
                applied.update(prepared.loras)
                if not checkpoint.architecture.syntax.is_comment(prompt):
                    kept.append(prompt)
            return kept

    def prefer_auto_precision(self) -> None:
        """Before any job, go over to `auto` if that comes to the same precision. Only a named f32 widens weights."""
        auto = replace(self._setup, options=replace(self._setup.options, precision="auto"))
        if auto.precision == self.precision:
            self._setup, self._executor = auto, auto.executor()

    def can_attend(self, attention: str) -> bool:
        """Whether the device and the precision allow a job this kind of attention."""
        try:
            self._setup.with_attention(attention)
        except RequestError:
            return False
        return True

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
