"""The processes that hold a served model: the nursery, and the loaders and workers forked from it."""
