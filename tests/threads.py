"""Runs all ranks of a world in one process, as threads that take turns.

Messages match by order, as under NCCL. A deadlock is found at once: all threads are blocked.
"""

import pickle
import threading
from collections import Counter, defaultdict

import torch

from optimus_fx.runtime.ranks.world import World
from optimus_fx.torch_private import FakeTensorMode


class _Hub:
    def __init__(self, size):
        self.turn = threading.Condition()  # held while a rank runs: tracing is not thread-safe
        self.posts = defaultdict(dict)
        self.waiting = {}
        self.running = size
        self.store = torch.distributed.HashStore()
        self.deadlocked = False

    def wait_until(self, is_done):
        self.waiting[threading.get_ident()] = is_done
        generator_state = torch.get_rng_state()  # each process would have its own
        while not is_done():
            stuck = sum(not check() for check in self.waiting.values())
            self.deadlocked |= stuck == self.running
            self.turn.notify_all()
            if self.deadlocked:
                raise TimeoutError("deadlock: every rank is blocked")
            self.turn.wait_for(lambda: is_done() or self.deadlocked or self._all_stuck())
        del self.waiting[threading.get_ident()]
        torch.set_rng_state(generator_state)

    def _all_stuck(self):
        return sum(not check() for check in self.waiting.values()) == self.running


class ThreadWorld(World):
    def __init__(self, rank, size, hub, device):
        super().__init__(rank, size, torch.device(device), hub.store)
        self.is_nccl = False
        self._hub = hub
        self._counts = Counter()

    def _meet(self, purpose, ranks, item):
        """Post `item`, and return a wait for the posts of all `ranks`."""
        self._counts[purpose, ranks] += 1
        posts = self._hub.posts[purpose, ranks, self._counts[purpose, ranks]]
        posts[self.rank] = item

        def wait():
            self._hub.wait_until(lambda: len(posts) == len(ranks))
            return [posts[rank] for rank in ranks]

        return wait

    def _in_place(self, purpose, ranks, tensor, combine):
        """The tensor is poisoned until the wait, so a read that comes too early shows."""
        wait = self._meet(purpose, ranks, tensor.clone())
        tensor.fill_(float("nan"))
        return lambda: tensor.copy_(combine(wait()))

    def make_groups(self, purpose, groups):
        self._groups.update({(purpose, ranks): None for ranks in groups})
        return []

    def _sum_on_host(self, tensor):
        return sum(self._meet("host", self.everyone, tensor)())

    def _gather_objects(self, item, ranks):
        return [pickle.loads(post) for post in self._meet("host", ranks, pickle.dumps(item))()]

    def all_to_all(self, items, ranks):
        return [posted[ranks.index(self.rank)] for posted in self._gather_objects(items, ranks)]

    def broadcast(self, tensor):
        tensor.copy_(self._meet("data", self.everyone, tensor.clone())()[0])

    def sum(self, tensor):
        return tensor.copy_(sum(self._meet("data", self.everyone, tensor.clone())()))

    def swap(self, parcels, lengths):
        posts = self._meet("data", self.everyone, [parcel.clone() for parcel in parcels])()
        assert [len(post[self.rank]) for post in posts] == list(lengths)
        return [post[self.rank] for post in posts]

    def swap_rows(self, rows, sends, out, receives, ranks):
        assert ("expert", ranks) in self._groups
        wait = self._meet("expert", ranks, rows.clone().split(sends))

        def checked():
            parcels = [post[ranks.index(self.rank)] for post in wait()]
            assert list(map(len, parcels)) == receives
            return torch.cat(parcels, out=out)

        return checked

    def all_reduce(self, tensor, ranks):
        assert ("tensor", ranks) in self._groups
        return self._in_place("tensor", ranks, tensor, sum)

    def gather_shards(self, shard, ranks):
        wait = self._meet("tensor", ranks, shard.clone())
        return lambda: torch.stack(wait())

    def scatter_sum(self, stacked, ranks):
        wait = self._meet("tensor", ranks, stacked.clone())
        return lambda: sum(wait())[ranks.index(self.rank)]

    def all_gather(self, flat, ranks):
        def join(posts):
            return torch.cat([post.chunk(len(ranks))[index] for index, post in enumerate(posts)])

        assert ("data", ranks) in self._groups
        return self._in_place("data", ranks, flat, join)

    def reduce_scatter(self, flat, ranks):
        wait = self._meet("data", ranks, flat.clone())
        return lambda: sum(wait()).chunk(len(ranks))[ranks.index(self.rank)]

    def send(self, tensor, to, channel):
        return self._meet(channel, (self.rank, to), tensor.clone())

    def receive(self, sizes, dtype, sender, channel):
        wait = self._meet(channel, (sender, self.rank), None)

        def checked():
            tensor = wait()[0]
            assert (tensor.shape, tensor.dtype) == (tuple(sizes), dtype)
            return tensor

        return checked


def run_ranks(size, function, device="cpu"):
    """`function(world)` on each rank. Returns the results, or raises the first failure."""
    # With a CUDA build and no GPU, PyTorch 2.11 makes a global device guard that is freed with the
    # first thread to enter this mode. That must not be a rank, or a later trace crashes.
    with FakeTensorMode():
        pass
    hub, results, failures = _Hub(size), [None] * size, []
    generator_state = torch.get_rng_state()

    def run(rank):
        with hub.turn:
            torch.set_rng_state(generator_state)
            try:
                results[rank] = function(ThreadWorld(rank, size, hub, device))
            except BaseException as error:
                failures.append(error)
            hub.running -= 1
            hub.waiting.pop(threading.get_ident(), None)
            hub.turn.notify_all()

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return results
