"""`serve`: pools of model processes behind HTTP, all inside one budget."""
