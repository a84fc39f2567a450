"""The child process that finds the budget that `memfit predict` would name for a model, on ordinary rows."""

from memfit.job.children import Json, answer_parent
from memfit.memory.allocator import settle_process


def _answer(**given: object) -> Json:
    from memfit.memory.budget import resolve_budget
    from memfit.memory.meter import process_bytes
    from memfit.memory.sizes import MIB
    from memfit.predict.choice import find_task
    from memfit.predict.footprint import PredictWays
    from memfit.predict.options import LoadOptions
    from memfit.predict.repeats import REPEATS_BYTES
    from memfit.tables.options import DEFAULT_MAX_ROW_BYTES

    task, backend = find_task(options := LoadOptions.parse(given))
    # The readers and writers of text formats, with their imports.
    held = {"Python and libraries": process_bytes(), "file buffers": 8 * MIB + REPEATS_BYTES}
    ways = PredictWays(task, backend, options.thread_count, DEFAULT_MAX_ROW_BYTES, held, largest_row_bytes=0)
    return {"bytes": ways.plan(resolve_budget(MIB)).smallest_budget_bytes}


if __name__ == "__main__":
    settle_process()
    answer_parent(_answer)
