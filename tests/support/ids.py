"""Ids that are the same in every run of a test. A sweep's id seeds the sampling of its audit."""

from random import Random
from uuid import UUID

ID_RNG = Random()


def generate_id():
    return str(UUID(int=ID_RNG.getrandbits(128), version=4))
