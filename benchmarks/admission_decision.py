"""The CPU of one admission decision, with 1,000 requests waiting."""

import statistics
import time

from benchmarks.report import row, target
from inferpulse.server.admission.ticket import RequestDescription
from inferpulse_app.simulation.job import Ask
from tests.admission.loads import Team, blocks
from tests.admission.simulation import Simulation

WAITING = 1000
ROUNDS = 2000


def run() -> None:
    fixed = {"max_concurrent": 32, "max_queue": 2 * WAITING}
    for label, tenants, limits in (
        ("fixed limit, 10 tenants", 10, fixed),
        ("adaptive, 10 tenants", 10, {"admission": "adaptive", "max_queue": 2 * WAITING}),
        ("adaptive, 250 tenants", 250, {"admission": "adaptive", "max_queue": 2 * WAITING}),
    ):
        release_us, arrival_us = measure(tenants, limits)
        target(f"{label}: whether the next may start", release_us, 50, " µs")
        row("  an arrival: its place, its prediction, and that", f"{arrival_us:.1f} µs")


def measure(tenants: int, limits: dict[str, object]) -> tuple[float, float]:
    """The simulated engine is full, and its clock moves on between decisions."""
    simulation = Simulation(queue_timeout=None, **limits)
    for number in range(tenants):
        team = Team(f"team-{number}", 0, (100, 2000), (200, 600), credential=None)
        simulation.start(team.closed_loop((WAITING + 32) // tenants + 2))
    gate = simulation.run(10).gate
    assert gate.demand().queued >= WAITING
    releases, arrivals = [], []
    text = Ask(None, blocks(0, 1000), 300).text()
    for number in range(ROUNDS):
        simulation.run(0.002)
        policy = simulation.node.policies.policy_for(f"team-{number % tenants}")
        request = RequestDescription(simulation.now, "chat", policy, True, text, 1, 300)
        began = time.perf_counter()
        gate.admit_waiting()
        releases.append((between := time.perf_counter()) - began)
        simulation.node.clock.now += 1e-9
        ticket = gate.enter(request, lambda: None)
        arrivals.append(time.perf_counter() - between)
        gate.leave(ticket, served=False)
    return statistics.mean(releases) * 1e6, statistics.mean(arrivals) * 1e6
