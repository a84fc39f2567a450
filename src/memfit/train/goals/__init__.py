"""One file for each task that `train` learns."""

from memfit.train.goals.answers import AnswerGoal
from memfit.train.goals.classes import ClassGoal
from memfit.train.goals.entities import EntityGoal
from memfit.train.goals.goal import Goal

GOALS: dict[str, type[Goal]] = {goal.name: goal for goal in (EntityGoal, ClassGoal, AnswerGoal)}
