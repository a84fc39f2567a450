"""The processes that hold a served model: the fork server, the model processes, and their workers."""
