"""From a profile as the user wrote it to the one that is built for a model."""

from impasto.engines.profile import DEFAULT_TOKENS, MAX_PROMPT_TOKENS, Profile, Range
from impasto.errors import RequestError
from impasto.pipeline.model import Model


def profile_for(model: Model, written: Profile, reference_tokens: int = 0) -> Profile:
    """A transformer's profile gets the model's usual tokens and guidance, and room for its prompts' padding."""
    architecture, usual = model.architecture, model.usual_tokens
    step = architecture.size_step
    if odd := next((side for side in (*written.width, *written.height) if side % step), None):
        raise RequestError(
            f"{architecture.title} takes sides in multiples of {step}, and the profile has {odd}; "
            f"use {odd + -odd % step}."
        )
    if usual is None:
        if written.tokens.max > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"The profile's tokens {written.tokens.max} is out of range; use 1 to {MAX_PROMPT_TOKENS} tokens."
            )
        return written

    def attended(tokens: int) -> int:
        rows = architecture.context_rows(tokens)
        return max(rows, tokens) if architecture.takes_references else rows

    low, best, most = written.tokens
    tokens = (
        usual if written.tokens == DEFAULT_TOKENS else Range(min(low, attended(low)), attended(best), attended(most))
    )
    # A negative shares the prompt's call only if it is as long, and most are far shorter.
    paired = architecture.context_rows(0) == architecture.context_rows(tokens.opt)
    guided = paired and architecture.defaults(model.training).cfg_scale > 1
    return written.for_transformer(tokens, guided=guided, references=reference_tokens)
