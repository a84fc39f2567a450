"""What the tasks that give a text one vector share: sentence-transformers' settings, and its prompts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from memfit.errors import InputError, spelled
from memfit.models.model import Model
from memfit.models.sentence_modules import own_settings, saved_prompt
from memfit.models.settings import Settings
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.task import Reading, Task, WholeText
from memfit.tokenize.windows import truncate_text

_MOST_STATED_TOKENS = 1 << 20  # a longer max_seq_length is a placeholder for no limit


class PromptedTask(Task):
    prompt: str  # what stands before each text
    # The kind of text that is read, such as "query", for a model that reads each kind in its own way.
    route: str | None
    width: int  # of a whole vector
    usual_similarity = "cosine"
    pools = True

    def __init__(self, model: Model, options: TaskOptions, settings: Settings) -> None:
        """`settings` are those of the Transformer module."""
        self._settings, self.own_settings = settings, own_settings(model.folder)
        stated = settings.get("max_seq_length", 0)
        if model.spec.takes_any_length and model.spec.max_tokens < stated <= _MOST_STATED_TOKENS:
            model.spec = replace(model.spec, positions=stated)
            if options.max_length is None:
                model.rules.add("max_seq_length is followed")
        super().__init__(model, options)
        self.lowercase = settings.get("do_lower_case", False)
        self.wanted = ((self._wanted("text"),),)

    def saved_prompts(self) -> dict[str, str]:
        names = self.own_settings.section("prompts").values
        return {name: saved_prompt(self.own_settings, name) for name in names}

    def length_for(self, route: str) -> int | None:
        """The limit that the model's files give a "query" or a "document", if they give it one."""
        return self._settings.optional(f"{route}_length", int)

    def _take_options(self) -> None:
        self.prompt, self.route = self._choose_prompt(), self.options.prompt_name

    def vary(self, options: TaskOptions, raw: bool) -> None:
        super().vary(options, raw)
        self._measure_prompt()

    def _choose_prompt(self) -> str:
        text, name = self.options.prompt, self.options.prompt_name
        if text is None and name is None:
            return saved_prompt(self.own_settings)
        return choose_prompt(self.saved_prompts(), text, name)

    def load_tokenizer(self) -> None:
        super().load_tokenizer()
        self._measure_prompt()

    def _measure_prompt(self) -> None:
        self.prompt_tokens = len(self.tokenizer.leading_ids(self.prompt, self.max_length))
        if self.prompt_tokens + self.tokenizer.template.single_specials >= self.max_length:
            raise InputError(f"the prompt fills all {self.max_length} tokens, and leaves none for the texts")

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        return WholeText(*truncate_text(self.tokenizer, fields["text"], self.max_length, self.prompt))


def choose_prompt(prompts: Mapping[str, str], text: str | None, name: str | None) -> str:
    """From its text or its name, one of which is given."""
    if text is not None:
        if name is not None:
            raise InputError(
                f"{spelled('prompt')} and {spelled('prompt_name')} both choose the prompt: give one"
            )
        return text
    if name is None or name not in prompts:
        raise InputError(
            f"the model has no prompt named {name!r} (it has {', '.join(prompts) or 'none'}): "
            f"give the text itself with {spelled('prompt')}"
        )
    return prompts[name]
