"""A frozen model that stays loaded for several engines, one after another."""


class ResidentModel:
    """Give the same one to each call of `start`."""
