"""The rates that the formulas take."""

import os
import statistics
from dataclasses import dataclass, replace

import torch

from optimus_fx.cost import formulas
from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import Grid
from optimus_fx.words import suggest


@dataclass(frozen=True)
class Link:
    """A kernel that runs beside a collective on this link takes `1 + slowdown` times as long."""

    latency: float  # seconds
    bandwidth: float  # bytes a second, in one direction
    slowdown: float = 0.0

    def send_seconds(self, nbytes: float) -> float:
        return formulas.SEND_SECONDS(nbytes=nbytes, latency=self.latency, bandwidth=self.bandwidth)

    def gather_seconds(self, nbytes: float, ranks: int) -> float:
        """The time of an all-gather or a reduce-scatter, whose whole tensor has `nbytes`."""
        rates = {"latency": self.latency, "bandwidth": self.bandwidth}
        return formulas.GATHER_SECONDS(nbytes=nbytes, ranks=ranks, **rates)

    def all_reduce_seconds(self, nbytes: float, ranks: int) -> float:
        rates = {"latency": self.latency, "bandwidth": self.bandwidth}
        return formulas.ALL_REDUCE_SECONDS(nbytes=nbytes, ranks=ranks, **rates)


MEASURED_LINKS = "tensor", "pipeline", "data"


@dataclass(frozen=True)
class Links:
    tensor: Link
    pipeline: Link
    data: Link
    # Where these are not the data link: that of EP, that within a server of `server_ranks`, and a
    # rank's own card.
    expert: Link | None = None
    server: Link | None = None
    network: Link | None = None
    server_ranks: int = 0

    def within(self, span: int) -> Link:
        """Returns the link of groups that lie within blocks of `span` consecutive ranks."""
        return self.server if self.server and self.server_ranks % span == 0 else self.data


@dataclass(frozen=True)
class Slicing:
    """A kernel can be cut into `units` along its tokens. Each further launch costs `overhead`.
    No cut may lie within a range of units that is `uncut`."""

    units: int = 1
    overhead: float = 0.0
    uncut: tuple[tuple[int, int], ...] = ()


# A slice is a whole tile of rows at least, and spends most of its time on useful work.
_MIN_SLICE_ROWS = 128
_MIN_SLICE_OVERHEADS = 4
_MAX_SLICES = 32
_ONE_RANK = Grid()
_TILE = 256 * 128  # the outputs of a matrix product that a multiprocessor computes at a time


@dataclass(frozen=True)
class Hardware:
    """The rates of one rank. A matrix product also pays for `idle_outputs` that it never stores."""

    name: str
    flop_rate: float
    attention_flop_rate: float
    idle_outputs: float
    memory_bandwidth: float
    launch_seconds: float
    view_seconds: float
    links: Links

    def kernel_seconds(
        self, flops: float, nbytes: float, inner: float = 0, is_attention: bool = False
    ) -> float:
        """`inner` is the dimension that a matrix product sums over."""
        return formulas.KERNEL_SECONDS(
            flops=flops + 2 * inner * self.idle_outputs,
            nbytes=nbytes,
            flop_rate=self.attention_flop_rate if is_attention else self.flop_rate,
            bandwidth=self.memory_bandwidth,
            latency=self.launch_seconds,
        )

    def slicing(self, seconds: float, rows: int, repeated_bytes: float) -> Slicing:
        """Decides how finely to cut a kernel whose every slice moves `repeated_bytes` again."""
        overhead = self.kernel_seconds(0, repeated_bytes)
        worthwhile = int(seconds / (_MIN_SLICE_OVERHEADS * overhead))
        return Slicing(max(min(rows // _MIN_SLICE_ROWS, worthwhile, _MAX_SLICES), 1), overhead)


@dataclass(frozen=True)
class Cluster:
    """Devices and their links. Rates are those that large 16-bit kernels and NCCL reach, but
    `peak_flops` is the data sheet's. docs/simulator.md gives the source of each."""

    gpu: str
    multiprocessors: int
    memory: int
    peak_flops: float
    matmul_efficiency: float
    attention_efficiency: float
    memory_bandwidth: float
    server_bandwidth: float
    network_bandwidth: float  # per GPU
    gpus: int = 8
    gpus_per_server: int = 8
    launch_seconds: float = 5e-6
    server_latency: float = 2e-5
    network_latency: float = 5e-5
    tensor_slowdown: float = 0.15
    data_slowdown: float = 0.05
    speed_spread: float = 0.0  # the standard deviation of the GPUs' speeds, as a share

    @property
    def slowest_peak(self) -> float:
        """A step waits for its slowest GPU. That one lies as far out as Blom's formula expects."""
        deviations = statistics.NormalDist().inv_cdf((self.gpus - 0.375) / (self.gpus + 0.25))
        return self.peak_flops / (1 + self.speed_spread * deviations)

    def hardware(self, llm: Grid = _ONE_RANK) -> Hardware:
        """Ranks count through TP, CP, PP and then DP, and fill one server after another."""
        server, tp, ep, replica = self.gpus_per_server, llm.tp, llm.ep, llm.replica_size
        holders = max(server // llm.size, min(llm.cp, server // tp))  # of a weight, in a server

        def link(span: int, cards: int, slowdown: float) -> Link:
            """The link of groups that lie within `span` ranks, with `cards` ranks a server."""
            if self.gpus <= server or server % span == 0:
                return Link(self.server_latency, self.server_bandwidth, slowdown)
            bandwidth = min(max(cards, 1) * self.network_bandwidth, self.server_bandwidth)
            return Link(self.network_latency, bandwidth, slowdown)

        links = Links(
            tensor=link(tp, min(tp, server) if tp % server == 0 else 1, self.tensor_slowdown),
            pipeline=link(replica, 1, 0.0),
            data=link(self.gpus, holders, self.data_slowdown),
        )
        if self.gpus > server:
            near, far = (link(span, 1, self.data_slowdown) for span in (server, self.gpus))
            links = replace(links, server=near, network=far, server_ranks=server)
        if ep > 1:
            # An all-to-all cannot share cards as a ring does, but some of it stays in the server.
            expert, local = link(replica * ep, 1, 0.0), min(max(server // replica, 1), ep - 1)
            bandwidth = min(expert.bandwidth * (ep - 1) / (ep - local), self.server_bandwidth)
            links = replace(links, expert=replace(expert, bandwidth=bandwidth))
        return Hardware(
            self.gpu,
            self.slowest_peak * self.matmul_efficiency,
            self.slowest_peak * self.attention_efficiency,
            self.multiprocessors * _TILE / 2,  # on average, half of the last wave of tiles is empty
            self.memory_bandwidth,
            self.launch_seconds,
            0.0 if self.multiprocessors else self.launch_seconds / 2,  # a GPU runs no view
            links,
        )


GPUS = {
    "a100-80gb": Cluster("a100-80gb", 108, 80 << 30, 312e12, 0.76, 0.60, 1.75e12, 2.3e11, 2.3e10),
    "h100-80gb": replace(
        Cluster("h100-80gb", 132, 80 << 30, 989e12, 0.70, 0.29, 2.9e12, 3.6e11, 4.6e10),
        data_slowdown=0.15,
        speed_spread=0.02,
    ),
}

USABLE = 0.9  # of a device's memory; the rest is for the runtime, NCCL and fragmentation

# Round assumptions, not measurements. A live run corrects them; `explain` uses them as they are.
CPU = replace(
    Cluster("one CPU core", 0, 0, 4e10, 1.0, 1.0, 8e9, 1e9, 1e9, launch_seconds=8e-6),
    server_latency=2e-4,
    network_latency=2e-4,
    tensor_slowdown=0.0,
    data_slowdown=0.0,
)


def cluster_of(device: torch.device, world_size: int) -> Cluster:
    """Returns the rates assumed before anything is timed. Any GPU gets an H100's."""
    rates = CPU if device.type == "cpu" else GPUS["h100-80gb"]
    host = int(os.environ.get("LOCAL_WORLD_SIZE", rates.gpus_per_server))
    return replace(rates, gpus=world_size, gpus_per_server=host, memory=capacity(device))


def cluster_named(gpu: str, world_size: int) -> Cluster:
    if not isinstance(gpu, str) or (cluster := GPUS.get(gpu.lower())) is None:
        hint = suggest(str(gpu).lower(), GPUS)
        raise PlanError(f"gpu must be one of {', '.join(GPUS)}, not {gpu!r}.{hint}")
    return replace(cluster, gpus=world_size, memory=int(USABLE * cluster.memory))


def capacity(device: torch.device) -> int:
    """The bytes that a rank can count on. CPU ranks share their host's memory."""
    if device.type == "cuda":
        return int(USABLE * torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(USABLE * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The data sheet's peak rate. It is known only for 16-bit types on the GPUs in `GPUS`."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    name = torch.cuda.get_device_name(device).lower().replace("h200", "h100")
    if "h100" in name and ("pcie" in name or "nvl" in name):  # they run at lower clocks
        return None
    return next((gpu.peak_flops for key, gpu in GPUS.items() if key.split("-")[0] in name), None)
