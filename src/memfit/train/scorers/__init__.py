"""One file for each task that `evaluate` scores."""

from memfit.train.scorers.answers import AnswerScorer
from memfit.train.scorers.classes import ClassScorer
from memfit.train.scorers.entities import EntityScorer
from memfit.train.scorers.scorer import Scorer

SCORERS: dict[str, type[Scorer]] = {"ner": EntityScorer, "classify": ClassScorer, "qa": AnswerScorer}
