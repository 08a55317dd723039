"""The faults that end a command. Their messages say what happened and what to do next."""


class OnwardError(Exception):
    """The job cannot proceed. Rows that had finished are kept."""


class UsageError(OnwardError):
    """The options are wrong, whatever the input and the engine."""


class NoChatTemplateError(OnwardError):
    """One fault for the whole job, since failing each row or borrowing a template would both mislead."""

    def __init__(self, model: str) -> None:
        super().__init__(
            f"{model} has no chat template, but the job has conversations or a system prompt. "
            "Use the model's chat version, add a chat_template.jinja to its folder, "
            "or turn each row into plain text with --prompt."
        )
