"""`serve`: pools of model processes behind HTTP, all inside one budget.

The server is one thread, and never imports a model. A fork server does the imports once, and forks a process
for each model, which forks its workers. Rows and results stay encoded in the server, so their size is known.
"""
