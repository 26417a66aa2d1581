"""The rates that the formulas take."""

import os
from dataclasses import dataclass, replace

import torch

from optimus_fx.cost import formulas


@dataclass(frozen=True)
class Link:
    """A kernel that runs beside a collective on this link takes `1 + slowdown` times as long."""

    latency: float  # seconds
    bandwidth: float  # bytes a second, in one direction
    slowdown: float = 0.0

    def send_seconds(self, nbytes: float) -> float:
        return formulas.SEND_SECONDS(nbytes=nbytes, latency=self.latency, bandwidth=self.bandwidth)

    def gather_seconds(self, nbytes: float, ranks: int) -> float:
        """Or a reduce-scatter's. `nbytes` is the whole tensor."""
        rates = {"latency": self.latency, "bandwidth": self.bandwidth}
        return formulas.GATHER_SECONDS(nbytes=nbytes, ranks=ranks, **rates)

    def all_reduce_seconds(self, nbytes: float, ranks: int) -> float:
        rates = {"latency": self.latency, "bandwidth": self.bandwidth}
        return formulas.ALL_REDUCE_SECONDS(nbytes=nbytes, ranks=ranks, **rates)


@dataclass(frozen=True)
class Links:
    """One for each kind of traffic."""

    tensor: Link
    pipeline: Link
    data: Link


@dataclass(frozen=True)
class Slicing:
    """A kernel can be cut into `units` along its tokens. Each further launch costs `overhead`."""

    units: int = 1
    overhead: float = 0.0


# A slice is a whole tile of rows at least, and spends most of its time on useful work.
_MIN_SLICE_ROWS = 128
_MIN_SLICE_OVERHEADS = 4
_MAX_SLICES = 32


@dataclass(frozen=True)
class Hardware:
    name: str
    flop_rate: float
    memory_bandwidth: float
    launch_seconds: float
    links: Links

    def kernel_seconds(self, flops: float, nbytes: float) -> float:
        return formulas.KERNEL_SECONDS(
            flops=flops,
            nbytes=nbytes,
            flop_rate=self.flop_rate,
            bandwidth=self.memory_bandwidth,
            latency=self.launch_seconds,
        )

    def slicing(self, seconds: float, rows: int, repeated_bytes: float) -> Slicing:
        """For a matrix product, each slice of which moves the weight or its gradient again."""
        overhead = self.kernel_seconds(0, repeated_bytes)
        worthwhile = int(seconds / (_MIN_SLICE_OVERHEADS * overhead))
        return Slicing(max(min(rows // _MIN_SLICE_ROWS, worthwhile, _MAX_SLICES), 1), overhead)


@dataclass(frozen=True)
class Cluster:
    """But for `peak_flops`, rates are what large kernels and NCCL reach, not the data sheet's.
    docs/simulator.md gives each one's source."""

    gpu: str
    multiprocessors: int
    memory: int
    peak_flops: float
    matmul_efficiency: float
    attention_efficiency: float
    memory_bandwidth: float
    server_bandwidth: float
    network_bandwidth: float  # a GPU
    gpus: int = 8
    gpus_per_server: int = 8
    launch_seconds: float = 5e-6
    server_latency: float = 2e-5
    network_latency: float = 5e-5
    tensor_slowdown: float = 0.15
    data_slowdown: float = 0.05

    def hardware(self, pp: int, tp: int) -> Hardware:
        """Ranks count through TP, then PP, then DP, and fill one server after another."""
        server = self.gpus_per_server

        def link(span: int, cards: int, slowdown: float) -> Link:
            """For groups that lie within `span` ranks, and have `cards` ranks in a server."""
            if self.gpus <= server or server % span == 0:
                return Link(self.server_latency, self.server_bandwidth, slowdown)
            bandwidth = min(max(cards, 1) * self.network_bandwidth, self.server_bandwidth)
            return Link(self.network_latency, bandwidth, slowdown)

        links = Links(
            tensor=link(tp, min(tp, server) if tp % server == 0 else 1, self.tensor_slowdown),
            pipeline=link(pp * tp, 1, 0.0),
            data=link(self.gpus, server // (pp * tp), self.data_slowdown),
        )
        flop_rate = self.peak_flops * self.matmul_efficiency
        return Hardware(self.gpu, flop_rate, self.memory_bandwidth, self.launch_seconds, links)


GPUS = {
    "a100-80gb": Cluster("a100-80gb", 108, 80 << 30, 312e12, 0.76, 0.60, 1.75e12, 2.3e11, 2.3e10),
    "h100-80gb": Cluster("h100-80gb", 132, 80 << 30, 989e12, 0.72, 0.55, 3.0e12, 3.6e11, 4.6e10),
}

_USABLE = 0.9  # of a device's memory; the rest is for the runtime, NCCL and fragmentation

# Round assumptions, not measurements. A live run corrects them; `explain` uses them as they are.
_LOOPBACK = Link(latency=2e-4, bandwidth=1e9)
CPU_CORE = Hardware("one CPU core", 4e10, 8e9, 8e-6, Links(_LOOPBACK, _LOOPBACK, _LOOPBACK))


def assumed(device_type: str, world_size: int, pp: int, tp: int) -> Hardware:
    if device_type == "cpu":
        return CPU_CORE
    return replace(GPUS["h100-80gb"], gpus=world_size).hardware(pp, tp)


def capacity(device: torch.device) -> int:
    """The bytes that a rank can count on. CPU ranks share their host's."""
    if device.type == "cuda":
        return int(_USABLE * torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(_USABLE * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The data sheet's, for the 16-bit types on a GPU that has a preset."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    name = torch.cuda.get_device_name(device).lower().replace("h200", "h100")
    if "h100" in name and ("pcie" in name or "nvl" in name):  # they run at lower clocks
        return None
    return next((gpu.peak_flops for key, gpu in GPUS.items() if key.split("-")[0] in name), None)
