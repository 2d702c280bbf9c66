"""Renders a population of synthetic insects, and keeps it moving under the simulated camera."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

import numpy as np

from trapd.sim.camera import SimulatedCamera
from trapd.sim.population import Behavior, Population
from trapd.sim.synthetic_plate import (
    DEFAULT_SIZE_MM,
    INSECT_COUNTS,
    PX_PER_MM,
    SPRITE_MM,
    SimulatedPlate,
    draw_background,
    draw_sprite,
    paste_sprite,
)
from trapd.utils.arrays import ImageArray

# In real time. It stands for the half hour between two sweeps.
INTERVAL_S = 10.0
INTERVALS_PER_DAY = 9
# The arrivals in each interval, as a fraction of the static plate's insects.
ARRIVAL_FRACTION = 0.1
BEHAVIOR = Behavior(walk_std_mm=20, wind_std_mm=1, blow_off_probability=0.3)


class MovingPlate:
    """A plate that starts bare."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._background = draw_background(DEFAULT_SIZE_MM, self._rng)
        # Insects stay half a sprite from the edges.
        area_mm = np.subtract(DEFAULT_SIZE_MM, SPRITE_MM)
        self._population = Population(list(INSECT_COUNTS), area_mm, BEHAVIOR, self._rng)
        self._sprites_by_id: dict[int, ImageArray] = {}
        self._interval_count = 0

    def advance_interval(self) -> None:
        population = self._population
        self._interval_count += 1
        if self._interval_count % INTERVALS_PER_DAY == 0:
            population.advance_day()
        population.advance_interval()
        population.add_arrivals(ARRIVAL_FRACTION * np.array(list(INSECT_COUNTS.values())))

    def render_plate(self) -> SimulatedPlate:
        image = self._background.copy()
        labels = self._population.labels
        true_counts = dict.fromkeys(labels, 0)
        sprites_by_id = {}
        for insect in self._population.insects:
            label = labels[insect["label"]]
            sprite = self._sprites_by_id.get(insect["id"])
            if sprite is None:
                sprite = draw_sprite(label, self._rng)
            sprites_by_id[insect["id"]] = sprite
            paste_sprite(image, sprite, insect["position_mm"] + SPRITE_MM / 2)
            true_counts[label] += 1
        self._sprites_by_id = sprites_by_id
        return SimulatedPlate(image, PX_PER_MM, true_counts)


@contextmanager
def animate_plate(
    plate: MovingPlate, camera: SimulatedCamera, on_change: Callable[[SimulatedPlate], None]
) -> Iterator[None]:
    """Advance `plate` every `INTERVAL_S` and show it to `camera`, for the duration of the block."""
    stop_event = Event()

    def advance_until_stopped() -> None:
        while not stop_event.wait(INTERVAL_S):
            plate.advance_interval()
            rendered_plate = plate.render_plate()
            camera.set_plate(rendered_plate)
            on_change(rendered_plate)

    Thread(target=advance_until_stopped, name="sim-insects", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
