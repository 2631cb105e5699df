"""ALFWorld as a Gymnasium env."""

from functools import cache

from cope_data._util.errors import InputError, require_one_of
from cope_data._util.files import StrPath, as_path
from cope_data._util.hashing import digest
from cope_envs.base import Outcome, Task
from cope_envs.envs.alfworld.data import default_dir, find_games, load_game
from cope_envs.envs.alfworld.expert import plan
from cope_envs.envs.alfworld.generating import VERSION, GeneratedTasks
from cope_envs.envs.alfworld.search import Searcher
from cope_envs.envs.benchmark import ONE_COMMAND, BenchmarkEnv
from cope_envs.prompts import Prompt

_MOST_GENERATED = 10**7
_SYSTEM = f"""\
You are doing a chore in a house, by typing commands. The first message shows the room and sets your task.

The commands are:
{{forms}}

Write them in lower case, and give each name with its number, as in "cabinet 2".
Go to a receptacle before you do anything there. Open it if it is closed, to see, take or leave things.
You can carry one object at a time.
Clean what you carry with a sinkbasin, heat it with a microwave and cool it with a fridge.
To look at an object in a lamp's light, carry it to the lamp and use the lamp.
"Nothing happens." means that the command was misspelled or is not possible now.

{ONE_COMMAND}"""


class ALFWorld(BenchmarkEnv):
    """Find an object in a room, perhaps clean, heat or cool it, and put it somewhere or look at it in light.

    `data_dir` holds `json_2.1.1/`. Observations and admissible commands are upstream's, byte for byte.
    `generate` puts that many new tasks in the place of the split's games. The `oracle` expert knows where
    everything is, and `search` only what it has seen.
    """

    eval_split = "valid_unseen"
    training_settings = ("generate",)

    def __init__(
        self,
        split: str = "train",
        data_dir: StrPath | None = None,
        max_steps: int = 50,
        generate: int = 0,
        expert: str = "oracle",
    ) -> None:
        require_one_of("ALFWorld", ("oracle", "search"), expert=expert)
        if type(generate) is not int or not 0 <= generate <= _MOST_GENERATED:
            raise InputError(
                f"generate must be a whole number from 0 to {_MOST_GENERATED:,}, got {generate!r}."
            )
        self._searches = expert == "search"
        self._files = find_games(default_dir() if data_dir is None else as_path(data_dir), split)
        self._generated = GeneratedTasks(self._files, split, generate) if generate else None
        if generate:
            self.caveat = (
                f"These tasks are generated in the rooms of {split}. They are not ALFWorld's own, "
                "so do not compare results on them with published ones."
            )
        super().__init__(self._generated or tuple(self._files), max_steps)

    def describe_edition(self) -> str:
        return "generated tasks" if self._generated else ""

    def data_version(self) -> str:
        # Another wording gives every game another size.
        games = digest([(task.id, path.stat().st_size) for task, path in self._files.items()])
        return f"generated-{VERSION}-{games}" if self._generated else games

    def find_task(self, task_id: str) -> Task | None:
        return self._generated.find(task_id) if self._generated else super().find_task(task_id)

    def _suggested_version(self) -> str:
        # The command forms come from each game, so the data's version covers them.
        return Prompt(_SYSTEM).version

    def start(self, task: Task) -> str:
        self._game = game = self._generated.game(task) if self._generated else load_game(self._files[task])
        self._searcher = Searcher(game.world, game.goal) if self._searches else None
        self.suggest_prompt(_prompt(game.grammar.forms))
        return game.intro

    def act(self, action: str) -> Outcome:
        move = self._game.commands.get(action.strip())
        feedback = self._game.play(action)
        if self._searcher and move:
            self._searcher.notice(move)
        valid = feedback is not None
        return Outcome("Nothing happens." if feedback is None else feedback, valid, success=self._game.won)

    def actions(self) -> list[str]:
        return sorted(self._game.commands)

    def expert(self) -> str:
        """The next command on the way to a win, or `look` if the game is won or can no longer be."""
        game = self._game
        move = self._searcher.choose() if self._searcher else next(iter(plan(game.world, game.goal)), None)
        return game.spelling[move or ("look", game.world.here)]


@cache
def _prompt(forms: tuple[str, ...]) -> Prompt:
    system = _SYSTEM.format(forms="\n".join(forms))
    return Prompt(system, reply_format=ONE_COMMAND, task_pattern=r"Your task is to: (.*)")
