"""Plays episodes on the reference, the tested server and its replica."""

from contextlib import suppress
from dataclasses import replace

from differential.episodes import LIMITS
from differential.grammar import Step
from differential.pair import Difference, Pair
from differential.probes import probe_for
from harness.resp import Command, Connection, content, is_error, items
from harness.servers import Server, wait_until

_READ_WHOLE_VALUE = {
    b"+string": b"GET %",
    b"+list": b"LRANGE % 0 -1",
    b"+set": b"SMEMBERS %",
    b"+hash": b"HGETALL %",
    b"+zset": b"ZRANGE % 0 -1 WITHSCORES",
    b"+stream": b"XINFO STREAM % FULL COUNT 0",
}
_WAIT = [b"WAIT", b"1", b"10000"]
_WAIT_FOR_BOTH = [b"WAIT", b"2", b"10000"]
FOLLOWER = "in the data of a replica that follows Redis"
DATA, REPLICA, BROKEN = "in the final data", "in the replica's data", "the connection broke"


class Rig:
    def __init__(self, reference: Server, tested: Server, replicas: list[Server]) -> None:
        """`replicas` is empty, or has the reference's, the tested server's, and a tested one of the reference."""
        self._reference = reference
        self._tested = tested
        self._replicas = replicas
        self._connections: dict[tuple[Server, int], Connection] = {}
        table = [items(entry) for entry in items(reference.call("COMMAND"))]
        self.commands = {content(entry[0]).upper() for entry in table}
        self._read_only = {content(entry[0]).upper() for entry in table if b"+readonly" in items(entry[2])}
        self._read_only |= {b"XINFO", b"OBJECT"}
        self._usual_limits = [[b"CONFIG", b"SET", name, usual] for name, (usual, _) in LIMITS.items()]
        self.compared = 0
        self._wait_for_replicas()

    def missing_commands(self) -> set[bytes]:
        return self.commands - {content(items(entry)[0]).upper() for entry in items(self._tested.call("COMMAND"))}

    def missing_settings(self) -> set[bytes]:
        return {command[2] for command in self._usual_limits if is_error(self._tested.call(*command))}

    def play(self, steps: list[Step], protocol: int) -> list[Difference]:
        """Runs the steps on emptied servers, up to the first difference that may have changed the data."""
        pair = self._pair(self._reference, self._tested, protocol)
        try:
            for connection in (pair.reference, pair.tested):
                connection.pipeline([[b"UNWATCH"], [b"SELECT", b"0"], [b"FLUSHALL"], *self._usual_limits])
                connection.call("ACL", "DELUSER", "ann", "bob")
            limits = self._usual_limits + [step[0] for step in steps if step[0][0] == b"CONFIG"]
            for replica in self._replicas:
                self._connection(replica, protocol).pipeline(limits)
            self._run(pair, steps)
            self.compared += pair.compared
            return pair.harmless + self._compare_data(pair, protocol)
        except Difference as difference:
            self.compared += pair.compared
            return [*pair.harmless, difference]
        except (OSError, ValueError) as error:
            return [Difference([], b"", self._recover(error).encode(), BROKEN)]

    @staticmethod
    def _run(pair: Pair, steps: list[Step]) -> None:
        batch: list[Command] = []
        for step in steps:
            if len(step) == 1 and (probe := probe_for(step[0])):
                pair.run(batch)
                batch = []
                probe(pair, step[0])
                pair.compared += 1
            else:
                batch += step
        pair.run(batch)

    def _compare_data(self, pair: Pair, protocol: int) -> list[Difference]:
        reads = self._reads_of_all_data(pair.reference)

        def differences(reference: Server, tested: Server) -> list[Difference]:
            reader = self._pair(reference, tested, protocol)
            reader.started = pair.started
            reader.run(reads)
            return reader.harmless

        if found := differences(self._reference, self._tested):
            return [replace(difference, note=DATA) for difference in found]
        if not self._replicas:
            return []
        redis_replica, tested_replica, follower = self._replicas
        if (count := pair.reference.call(*_WAIT_FOR_BOTH)) != b":2":
            return [Difference(_WAIT_FOR_BOTH, b":2", count, FOLLOWER)]
        if found := differences(redis_replica, follower):
            return [replace(difference, note=FOLLOWER) for difference in found]
        if (count := pair.tested.call(*_WAIT)) != b":1":
            return [Difference(_WAIT, b":1", count, REPLICA)]
        if found := differences(self._reference, tested_replica):
            # Redis does not replicate every detail of a consumer group, so to match its replica is right too.
            also = [difference.command for difference in differences(redis_replica, tested_replica)]
            found = [difference for difference in found if difference.command in also]
        return [replace(difference, note=REPLICA) for difference in found]

    @staticmethod
    def _reads_of_all_data(reference: Connection) -> list[Command]:
        reads: list[Command] = []
        for db in (b"1", b"0"):
            listing = [[b"SELECT", db], [b"KEYS", b"*"]]
            keys = sorted(map(content, items(reference.pipeline(listing)[1])))
            reads += listing
            for key, kind in zip(keys, reference.pipeline([[b"TYPE", key] for key in keys]), strict=True):
                words = _READ_WHOLE_VALUE[b"+" + content(kind)].split()
                reads += [[key if word == b"%" else word for word in words], [b"PEXPIRETIME", key]]
                if kind == b"+hash":
                    fields = sorted(map(content, items(reference.call("HKEYS", key))))
                    reads.append([b"HPEXPIRETIME", key, b"FIELDS", b"%d" % len(fields), *fields])
        return reads

    def _pair(self, reference: Server, tested: Server, protocol: int) -> Pair:
        return Pair(self._connection(reference, protocol), self._connection(tested, protocol), self._read_only)

    def _connection(self, server: Server, protocol: int) -> Connection:
        if (server, protocol) not in self._connections:
            self._connections[server, protocol] = Connection(server.port)
            self._connections[server, protocol].call("HELLO", str(protocol))
        return self._connections[server, protocol]

    def _recover(self, error: Exception) -> str:
        """Reconnects, restarts whatever died or hangs, and says what happened."""
        for connection in self._connections.values():
            connection.close()
        self._connections.clear()
        story = str(error)
        roles = ["reference", "server", "reference's replica", "replica", "replica that follows Redis"]
        for role, server in zip(roles, [self._reference, self._tested, *self._replicas], strict=False):
            with suppress(OSError):
                server.call("PING")
                continue
            story = f"the {role} died or hangs; its log ends:\n{server.log_tail(5)}"
            server.start()
        self._wait_for_replicas()
        return story

    def _wait_for_replicas(self) -> None:
        wait_until(
            "the replicas are linked",
            lambda: all("master_link_status:up" in replica.text("INFO", "replication") for replica in self._replicas),
        )
