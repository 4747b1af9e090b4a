"""Send and recv: the two halves of a permute, which devices post apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from collsim.collectives.devices import Pairs
from collsim.collectives.groups import resolve_pairs
from collsim.collectives.movement import Permute
from collsim.dialects import mhlo
from collsim.errors import Invalid, Remark, located
from collsim.ir import Grid, Op

POSTS = (mhlo.send, mhlo.recv)


class Transfer(Permute):
    """`channel` is 0 for all those that pair up by their order alone."""

    is_recordable = False

    def __init__(self, op: Op, peers: Pairs, channel: int, grid: Grid) -> None:
        super().__init__(op, peers)
        self.channel = channel
        self.is_send = op.definition is mhlo.send
        self.is_with_host: bool = op["is_host_transfer"]
        self.operand_types = self.result_types = self.operand_types or self.result_types
        if len(self.operand_types) != len(op.operands if self.is_send else op.results) - 1:
            raise Invalid(f"the data of {self.kind} must be arrays, with no token among them")
        # Only the send counts, so that the two together move what a permute does.
        self.nbytes = sum(type_.nbytes for type_ in self.operand_types) * self.is_send
        own, other = (peers.sources, peers.targets)[:: 1 if self.is_send else -1]
        self.peer_of = np.full(grid.size, -1)
        self.peer_of[own] = other


def prepare_transfers(ops: Iterable[Op], grid: Grid) -> dict[Op, Transfer]:
    """A channel that has both sends and recvs is private to them. XLA's GPU programs may number
    the two ends apart, so all other channels are one."""
    posts = [op for op in ops if op.definition in POSTS]
    between_devices = [op for op in posts if not op["is_host_transfer"]]
    sending, receiving = (
        {op["channel_id"] for op in between_devices if op.definition is end} for end in POSTS
    )
    channels: defaultdict[int, list[Op]] = defaultdict(list)
    for op in between_devices:
        channels[op["channel_id"] if op["channel_id"] in sending & receiving else 0].append(op)
    channel_of = {op: channel for channel, users in channels.items() for op in users}
    transfers = {}
    for op in posts:
        with located(op.location):
            channel = channel_of.get(op, op["channel_id"])
            if op["is_host_transfer"]:
                pairs = Pairs.of([], [])
            elif op["source_target_pairs"]:
                pairs = resolve_pairs(op, grid)
            else:
                pairs = _between_owners(channels[channel], grid)
            transfers[op] = Transfer(op, pairs, channel, grid)
    return transfers


def channel_remarks(transfers: Iterable[Transfer]) -> Iterator[Remark]:
    """One warning, if ends with different channel ids may pair up."""
    pooled = [each for each in transfers if not each.channel and not each.is_with_host]
    renumbered = next((each for each in pooled if each.op["channel_id"]), None)
    if renumbered and len({each.is_send for each in pooled}) == 2:
        missing = "recv" if renumbered.is_send else "send"
        yield Remark(
            f"channel {renumbered.op['channel_id']} has no {missing}, so this {renumbered.kind} "
            f"pairs up by order with a {missing} on another channel",
            renumbered.op.location,
            ("XLA's GPU runtime does the same, but one that goes by channel would hang",),
        )


def _between_owners(ops: list[Op], grid: Grid) -> Pairs:
    """Old programs name no pairs, but place each end on one partition."""
    senders, receivers = (
        {_owner(op) for op in ops if op.definition is end and not op["source_target_pairs"]}
        for end in POSTS
    )
    owners = [*senders, *receivers]
    if len(senders) != 1 or len(receivers) != 1 or not set(owners) <= set(range(grid.partitions)):
        raise Invalid(
            "nothing says which devices this transfer connects",
            "give it source-target pairs, as in "
            "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}",
            "or, if it talks to the host, is_host_transfer=true",
        )
    replicas = np.arange(grid.replicas) * grid.partitions
    return Pairs.of(replicas + owners[0], replicas + owners[1])


def _owner(op: Op) -> int:
    shardings = op.annotations.get("sharding") or ()
    return next((each.devices[0] for each in shardings if each and each.kind == "maximal"), -1)
