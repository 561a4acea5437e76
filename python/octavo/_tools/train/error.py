"""The failure that a user can put right."""


class TrainingError(Exception):
    """Training can't start or go on. The message is one line, and says why."""
