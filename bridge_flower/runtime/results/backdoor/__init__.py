"""A backdoor's success, beside that of the same trigger on a model that nobody attacked."""
