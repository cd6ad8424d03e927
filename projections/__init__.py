"""Pure folds: the state that a log adds up to, and the views made from it."""
