"""On a GPU or TPU: run the quick tests and the main benchmarks, within ten minutes.

It installs nothing. Besides jaxreg's own dependencies it needs pytest, pytest-xdist, Flax, Orbax,
Equinox, chex, scikit-learn, pandas and matplotlib. Tests of other peers skip if those are missing.
"""

import argparse
import os
import signal
import subprocess
import sys
import time

TEST_SECONDS, ALL_SECONDS = 330, 575
GRACE_SECONDS = 15  # pytest-xdist gives a busy worker ten seconds to stop.
ROWS = "step-prox", "step-loss", "step-fit", "step-noise", "jacobian", "dropout", "perturb"
# Each part has a process of its own, as only one at a time may hold a TPU.
DESCRIBE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"


def run(*arguments, seconds, **variables):
    """Whether Python finished with these arguments in time, and without an error."""
    # After an interrupt, unlike a termination, pytest still explains the failures that it has seen.
    limits = "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{max(seconds, 1):.0f}"
    command = "timeout", *limits, sys.executable, "-u", *arguments
    code = subprocess.call(command, env=os.environ | variables)
    return {0: "passed", 124: "OUT OF TIME", -signal.SIGKILL: "OUT OF TIME"}.get(code, "FAILED")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.accelerator", description=__doc__)
    parser.add_argument("--allow-cpu", action="store_true", help="to try out this program")
    options, started = parser.parse_args(), time.monotonic()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    described = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True)
    platform, card = described.strip().split(" ", 1)
    if platform == "cpu" and not options.allow_cpu:
        sys.exit(f"The JAX of {sys.executable} finds no GPU or TPU. Choose another with PYTHON=.")

    workers = 0 if platform == "tpu" else min(os.cpu_count() or 1, 16)
    tests = "-m", "pytest", "-q", "-m", "not slow", f"-n{workers}", "--dist=worksteal"
    # Tests spend their time compiling, and autotuning is much of that.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
    tested = run(*tests, seconds=TEST_SECONDS, XLA_FLAGS=flags, OPENBLAS_NUM_THREADS="1")
    outcomes = {"tests": tested}
    left = ALL_SECONDS - (time.monotonic() - started)
    outcomes["benchmarks"] = run("-m", "bench", "--rounds=2", *ROWS, seconds=left)
    print(f"\nOn {card}, in {time.monotonic() - started:.0f} s:")
    for name, outcome in outcomes.items():
        print(f"  {name:<12}{outcome}")
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()
