"""What a program would cost on an NVIDIA H100, from XLA's cost model and with no card present.

XLA compiles the program for the card that `h100.textproto` describes, and estimates each kernel's
time. To that this module adds a launch for each kernel and a delay for each value that the host
must wait for. It needs `jax-cuda13-plugin`. Compare its figures only with each other.
"""

import dataclasses
import functools
import math
import re
from pathlib import Path

import jax
from jax.experimental import topologies

from jaxreg._backend.platform import as_on_gpu

LAUNCH_SECONDS, WAIT_SECONDS = 2e-6, 10e-6
BYTES_PER_SECOND = 3e12  # For a kernel that XLA has no estimate of, such as a library call.
ASSUMED_ROUNDS = 4  # Of a loop that runs until a condition holds.

_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z][a-z-]*)\(")
# A Triton kernel has an estimate of its own, which comes first. Its "sol" one is near zero.
_ESTIMATE = re.compile(r'"exec_time_us":([^,]+),[^{}]*"name":"(?:indexing-cost-model|sol)"')


@dataclasses.dataclass(frozen=True)
class Cost:
    """The time inside kernels, the kernels launched, and the times that the host waits."""

    kernel_seconds: float = 0.0
    kernels: int = 0
    waits: int = 0

    @property
    def seconds(self):
        return self.kernel_seconds + LAUNCH_SECONDS * self.kernels + WAIT_SECONDS * self.waits

    def __add__(self, other):
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Cost(*map(sum, pairs))

    def __mul__(self, times):
        return Cost(*(times * x for x in dataclasses.astuple(self)))


def compiled(function, *args, donated=0):
    """`jax.jit(function)` for the H100, on the shapes of `args`. The first `donated` are reused."""

    def described(x):
        kind = jax.typeof(x)
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=_sharding(), weak_type=kind.weak_type
        )

    with as_on_gpu():
        lowered = jax.jit(function, donate_argnums=range(donated)).lower(
            *jax.tree.map(described, args)
        )
    return lowered.compile(compiler_options={"xla_gpu_collect_cost_model_stats": True})


def cost(program):
    """The `Cost` of one run of a program from `compiled`."""
    found = _COMPUTATION.findall(program.as_text())
    bodies = {name: body.splitlines() for _, name, body in found}

    @functools.cache
    def of_computation(name):
        return sum(map(of_instruction, bodies[name]), Cost())

    def of_instruction(line):
        instruction = _INSTRUCTION.search(line)

        def called(attribute):
            names = " ".join(re.findall(rf"\b(?:{attribute})=(\{{.*?\}}|\S+)", line))
            return [of_computation(name) for name in re.findall(r"%([\w.-]+)", names)]

        match instruction["opcode"]:
            case "while":
                (test,), (body,) = called("condition"), called("body")
                if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
                    return body * int(known[1])
                return body * ASSUMED_ROUNDS + (test + Cost(waits=1)) * (ASSUMED_ROUNDS + 1)
            case "conditional":
                branches = called("true_computation|false_computation|branch_computations")
                return min(branches, key=lambda branch: branch.seconds) + Cost(waits=1)
            case "call" | "async-start":
                return called("to_apply|calls")[0]
            case opcode if opcode in _NO_KERNEL or opcode.endswith("-done"):
                return Cost()
        if estimate := _ESTIMATE.search(line):
            return Cost(1e-6 * float(estimate[1]), kernels=1)
        return Cost(2 * _bytes(instruction["type"]) / BYTES_PER_SECOND, kernels=1)

    return of_computation(next(name for is_entry, name, _ in found if is_entry))


def _bytes(hlo_type):
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", hlo_type)
    return sum(
        int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


@functools.cache
def _sharding():
    card = Path(__file__).with_suffix(".textproto").read_text(encoding="utf-8")
    topology = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1")
    # With a mesh, even of one device, JAX cannot vmap every convolution.
    return jax.sharding.make_single_device_sharding(topology.devices[0])
