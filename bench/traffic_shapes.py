"""Synthetic hours of traffic: seeded Poisson arrivals under a rate that varies."""

import math
import random


def poisson(rate, highest, duration, seed, span_s=3600):
    """Arrivals at `rate(t)`, which stays under `highest`, each lasting `duration(random)`."""
    chance, now, arrivals = random.Random(seed), 0.0, []
    while (now := now + chance.expovariate(highest)) < span_s:
        if chance.random() * highest < rate(now):
            arrivals.append(now)
    return [at - arrivals[0] for at in arrivals], [duration(chance) for _ in arrivals]


def about(mean_s, sigma=0.5):
    """Log-normal durations."""
    return lambda chance: mean_s * chance.lognormvariate(-(sigma**2) / 2, sigma)


def mixed(short_s, long_s, share):
    return lambda chance: long_s if chance.random() < share else short_s


def flash(usual, extra, at_s, fade_s):
    return lambda t: usual + (extra * math.exp((at_s - t) / fade_s) if t > at_s else 0)


def wave(low, high, period_s):
    return lambda t: low + (high - low) * (1 - math.cos(2 * math.pi * t / period_s)) / 2


def pulses(low, high, period_s, length_s):
    return lambda t: high if t % period_s >= period_s - length_s else low


def random_walk(seed, low, high, step_s):
    chance, levels = random.Random(seed), [math.sqrt(low * high)]
    while len(levels) * step_s <= 3600:
        levels.append(min(max(levels[-1] * chance.lognormvariate(0, 0.25), low), high))
    return lambda t: levels[int(t / step_s)]


def random_bursts(seed, low, high, gap_s, length_s):
    chance, now, busy = random.Random(seed), 0.0, set()
    while now < 3600:
        now += chance.expovariate(1 / gap_s)
        end = now + chance.expovariate(1 / length_s)
        busy.update(range(int(now), int(now := end)))
    return lambda t: high if int(t) in busy else low


TUNING = {
    "steady": lambda: poisson(lambda t: 10, 10, about(2), 1),
    "diurnal": lambda: poisson(wave(1, 20, 1800), 20, about(2), 2),
    "spikes": lambda: poisson(pulses(3, 30, 600, 40), 30, about(1), 3),
    "on and off": lambda: poisson(pulses(0, 15, 240, 120), 15, about(1), 4),
    "short requests": lambda: poisson(wave(5, 60, 1200), 60, about(0.2), 5),
    "long requests": lambda: poisson(wave(0.3, 1, 3600), 1, about(40), 6),
    "ramp": lambda: poisson(lambda t: 0.5 + t / 150, 25, about(3), 7),
    "random walk": lambda: poisson(random_walk(8, 1, 40, 30), 40, about(1.5), 8),
    "random bursts": lambda: poisson(random_bursts(9, 1, 25, 150, 20), 25, about(1), 9),
    "heavy tail": lambda: poisson(lambda t: 8, 8, about(2, sigma=1.6), 10),
    "very short requests": lambda: poisson(wave(10, 100, 900), 100, about(0.02), 11),
    "very long requests": lambda: poisson(lambda t: 0.2, 0.2, about(120), 12),
    "low rate": lambda: poisson(lambda t: 0.1, 0.1, about(8), 13),
    "fast wave": lambda: poisson(wave(2, 20, 200), 20, about(2), 14),
}

HELD_OUT = {
    "stairs": lambda: poisson(lambda t: (4, 12, 6, 20, 2, 9)[int(t / 600)], 20, about(2.5), 15),
    "flash crowd": lambda: poisson(flash(3, 40, 1200, 200), 43, about(1), 16),
    "batch jobs": lambda: poisson(pulses(0.5, 100, 400, 2), 100, about(3), 17),
    "slow walk": lambda: poisson(random_walk(18, 1, 30, 120), 30, about(4, sigma=1), 18),
    "rare bursts": lambda: poisson(random_bursts(19, 2, 16, 500, 60), 16, about(2), 19),
    "mixed lengths": lambda: poisson(wave(4, 12, 700), 12, mixed(0.1, 30, share=0.05), 20),
}
