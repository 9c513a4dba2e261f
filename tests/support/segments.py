"""A thread that takes the scheduler's place, for tests of real shared memory."""

import os
import socket
import threading
from contextlib import suppress
from itertools import count

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.memory_socket import receive_packet, send_packet
from shoal.ipc.messages.memory import OpenSegment, ReserveSegment, RetireSegment, SegmentGrant
from shoal.ipc.shm.segments import SharedMemory


def packet_sockets():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class SegmentKeeper:
    """Answers calls on memory sockets, and keeps each segment's descriptor.

    While `refusal` is set, it refuses new segments with that text.
    """

    def __init__(self):
        self.descriptors = {}
        self.retired = []
        self.refusal = ""
        self._ids = count(1)
        self._clients = []

    def connect(self, make_memory=SharedMemory):
        ours, theirs = packet_sockets()
        memory = make_memory(theirs)
        thread = threading.Thread(target=self._serve, args=(ours,))
        thread.start()
        self._clients.append((memory, thread))
        return memory

    def disconnect(self):
        """Close every client, and return once each call that they sent has been handled."""
        for memory, thread in self._clients:
            memory.close()
            thread.join()

    def _serve(self, sock):
        with sock, suppress(ChannelClosedError):
            while True:
                match receive_packet(sock):
                    case ReserveSegment(), descriptor if self.refusal:
                        os.close(descriptor)
                        send_packet(sock, SegmentGrant(0, self.refusal))
                    case ReserveSegment(), descriptor:
                        segment = next(self._ids)
                        self.descriptors[segment] = descriptor
                        send_packet(sock, SegmentGrant(segment))
                    case OpenSegment(segment), _:
                        send_packet(sock, SegmentGrant(segment), self.descriptors[segment])
                    case RetireSegment(segment), _:
                        self.retired.append(segment)
