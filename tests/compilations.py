"""Counting the programs that JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each compilation inside the block."""
    events = []

    def record(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
