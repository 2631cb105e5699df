"""One record as an episode. It depends on no other record, so any process can read it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from cope_data.episode import Episode
from cope_data.logs.formats import PLAIN, Format
from cope_data.logs.plain import UnclearRewardError, read_episode
from cope_data.logs.prompt_pairs import with_prompt
from cope_data.logs.records import MISSING, Fields, Record, field_name, find, is_blank

# Where a format has read one of these, it knows the field better than --messages-field would.
_HISTORIES_OF_FORMATS = {"completion", "conversations", "history", "messages", "output", "response.output"}


@dataclass
class RecordReader:
    named: dict[str, str]
    """The path that the user gave for a field of the plain log."""
    success_reward: float | None
    has_outcomes: bool
    """They are joined later, so a reward that is unclear does no harm."""
    brief: bool
    """A failure at a named task may lack the turns after its first."""
    trims_messages: bool = False
    """It may lack their messages too, unless it has an id: then they tell whether it is a duplicate."""
    found: set[str] = field(default_factory=set)
    """Those of `named` that some record had."""
    first_fields: list[str] = field(default_factory=list)

    def read(self, record: Record, log_format: Format) -> Episode:
        """Its id is empty if the record gives none. Raises ValueError, with the cause alone."""
        try:
            fields = log_format.read(record)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"the reader {log_format.name!r} raised {error!r}") from error
        fields = with_prompt(self._with_named_fields(fields, record, log_format) if self.named else fields)
        try:
            episode = read_episode(fields, self.success_reward, brief=self.brief)
        except UnclearRewardError:
            if not self.has_outcomes:
                raise
            return read_episode(fields | {"success": None, "reward": None}, None)
        is_failure = episode.success is False and episode.task_id and episode.turns
        if self.trims_messages and is_failure and not episode.id:
            first = episode.turns[0]
            return replace(episode, messages=episode.messages[: first.message + 1], turns=(first,))
        return episode

    def _with_named_fields(self, fields: Fields, record: Record, log_format: Format) -> Fields:
        self.first_fields = self.first_fields or list(record.value)
        # An object that a flag looks into, as with `score.total`, is not the plain log's field of that name.
        roots = (field_name(path.partition(".")[0]) for path in self.named.values())
        named: Fields = {name: None for name in roots if isinstance(fields.get(name), dict)}
        for name, path in self.named.items():
            value = find(record.value, path)
            if value is MISSING or is_blank(value):
                value = None
            else:
                self.found.add(name)
            named[name] = value
        if "success" in self.named:
            named["reward"] = None
        if field_name(self.named.get("task_id", "")) == "id":
            named["id"] = None  # it repeats with every attempt, and those are no duplicates
        if self.named.get("messages") in _HISTORIES_OF_FORMATS and log_format != PLAIN:
            del named["messages"]
        return fields | named
