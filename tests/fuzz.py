"""Run many random cases and print those that fail: `python -m tests.fuzz --help`."""

import argparse
import dataclasses
import itertools
import multiprocessing
import random
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import normc as nc
from normc.compiler import targets
from normc.schedules.schedule import scheduled
from tests import random_graphs, random_quantized
from tests.older_chips import imitate
from tests.random_graphs import DIRECTIVES, MODES, NAMES, random_schedule

CASE_SECONDS = 300  # past this a case counts as hung
SCHEDULES = 12  # that a case tries, since most cannot work
TINY = {"sms": 4, "shared_per_sm": 5 << 10, "checks_spills": False}


def _drawn_by(seed):
    return random_graphs if seed < random_quantized.QUANTIZING else random_quantized


def _random_keywords(rng, tiny):
    """For `nc.compile`: a few directives, and at times one that names an array, value or kernel."""
    schedule, hold = random_schedule(rng.random()), rng.choice(DIRECTIVES["hold"])
    schedules = (
        schedule,
        nc.Schedule().hold("shared").cluster(1).gang(rng.choice((1, 2))).threads(32),  # a window
        nc.Schedule().hold("shared").persistent(False).threads(rng.choice((32, 64, 96))),
        schedule.hold(hold, rng.choice(("x0", "x1"))),
        schedule.cut(rng.choice(NAMES)),
        schedule.kernel(1, random_schedule(rng.random())),
        schedule.template("persistent"),
        scheduled(schedule, lanes=rng.choice((1, 4, 32, 64))),
        scheduled(schedule, combine=rng.random() < 0.5),
    )
    invariant = rng.random() < 0.15 and not tiny  # its fixed blocks need a real GPU's memory
    return {"schedule": rng.choice(schedules), "batch_invariant": invariant}


def _check(seed, options):
    arguments, rng = (seed, options.target, options.scale, options.mode), random.Random(seed)
    run = partial(_drawn_by(seed).check, *arguments, resize=options.resize)
    for _ in range(SCHEDULES * options.schedules):
        keywords = _random_keywords(rng, options.tiny)
        try:
            return run(**keywords)
        except Exception as error:
            if not str(error).startswith(("schedule: ", "batch_invariant")):
                print(f"seed {seed} had {keywords}", flush=True)
                raise
    return run()


def _shrink(target):
    known = targets.TARGETS[target]
    device = dataclasses.replace(known.toolchain.limits(None), **TINY)
    toolchain = dataclasses.replace(known.toolchain, limits=lambda _: device)
    targets.TARGETS[target] = dataclasses.replace(known, toolchain=toolchain)


def _serve(pipe, options):
    torch.set_num_threads(1)
    if options.chip:
        imitate(options.chip, pytest.MonkeyPatch())
    if options.tiny:
        _shrink(options.target)
    for seed in iter(pipe.recv, None):
        try:
            _check(seed, options)
            pipe.send(None)
        except Exception:
            pipe.send(traceback.format_exc(limit=-6))


class _Worker:
    """A process that checks seeds, so that a crash or a hang is blamed on the right one."""

    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()

    def check(self, seed):
        """The error's text, or None."""
        try:
            self.pipe.send(seed)
            if self.pipe.poll(CASE_SECONDS):
                return self.pipe.recv()
            error = f"no answer in {CASE_SECONDS} s"
        except (EOFError, OSError):
            self.process.join()
            error = f"the process died with the exit code {self.process.exitcode}"
        self.stop()
        return error

    def finish(self):
        """A sanitizer counts a process that was killed as a fault."""
        if self.process.is_alive():
            self.pipe.send(None)
            self.process.join(CASE_SECONDS)
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.join()


def _work(seeds, options, deadline):
    errors, worker = {}, _Worker(options)
    while time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
        worker = worker if worker.process.is_alive() else _Worker(options)
        error = errors[seed] = worker.check(seed)
        if error:
            case = _drawn_by(seed).Case(seed, options.scale, options.mode)
            print(f"=== seed {seed}\n{case}\n{error}", flush=True)
            if options.target == "cuda" and "AssertionError" not in error:
                worker.stop()  # a GPU fault spoils the rest of its process
    worker.finish()
    return errors


def _seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end) if end else int(first) + 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", default="emulator")
    parser.add_argument(
        "--seeds",
        type=_seeds,
        nargs="+",
        default=[range(200)],
        help=f"A:B, or one seed; several take turns. From {random_graphs.INDEXING} on, graphs also "
        f"index, join, pad, write and drop out; from {random_graphs.MASKING} on, norms have masks; "
        f"from {random_graphs.EXTENDING} on, there are users' ops and gradients, and tiles; "
        f"from {random_quantized.QUANTIZING} on, a forward pass ends by quantizing",
    )
    parser.add_argument("--chip", help="an older one, such as sm_75, for the GPU to imitate")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the element count")
    parser.add_argument("--mode", choices=MODES, help="by default the seed decides")
    parser.add_argument("--schedules", action="store_true", help="random ones, where legal")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="plan for a GPU so small that these rows need windows, gangs and splits",
    )
    parser.add_argument("--resize", action="store_true", help="first call with larger sizes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case later")
    options = parser.parse_args(arguments)
    if options.chip and options.target != "cuda":
        parser.error("--chip needs --target cuda")
    if options.tiny and options.target not in ("cuda", "emulator"):
        parser.error("--tiny needs --target cuda or emulator")

    turns = itertools.chain.from_iterable(itertools.zip_longest(*options.seeds))
    seeds, deadline = (
        iter([seed for seed in turns if seed is not None]),
        time.monotonic() + options.seconds,
    )
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = [pool.submit(_work, seeds, options, deadline) for _ in range(options.jobs)]
        errors = {seed: error for job in jobs for seed, error in job.result().items()}
    failed = sorted(seed for seed, error in errors.items() if error)
    print(f"{len(errors)} seeds run, {len(failed)} failed:", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
