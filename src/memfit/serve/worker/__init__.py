"""The processes that hold a served model: the fork server, and the loaders and workers forked from it."""
